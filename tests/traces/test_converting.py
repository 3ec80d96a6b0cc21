"""Ordinary reasoning data becomes traces that keep every word, within a context."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from datasets import Dataset, DatasetDict
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_text import CHAT_TEMPLATE, bpe_tokenizer, chat_tokenizer, enabled, plain_model
from typer.testing import CliRunner

from pencil_hf import EndpointSummarizer, ModelSummarizer, chat_prompt_ids, convert_cot, dry_run, tokenize_traces
from pencil_hf.cli import app
from pencil_hf.traces.blocks import _longest, head, split_last, tail
from pencil_hf.traces.encoding import TraceEncoder

TOKENIZER = enabled(context=100_000)[1]
THOUGHT = "\n\n".join(f"Step {n} starts. It gives {n * n}." for n in range(30))
ROW = {"prompt": "Square them.", "completion": f"<think>\n{THOUGHT}\n</think>\n\nIt is 841."}


def without_summaries(trace):
    return re.sub(r"\[SEP].*?\[RETURN]|\[CALL]", "", trace, flags=re.DOTALL).replace("\u2060", "")


def summaries(trace):
    return re.findall(r"\[SEP](?:\[CALL])?(.*?)\[RETURN]", trace, flags=re.DOTALL)


def counted(calls):
    def summarize(problem, work, max_tokens):
        calls.append((problem, work, max_tokens))
        return f"Up to {re.findall(r'[0-9]+', work)[-1]}."

    return summarize


def test_text_is_cut_at_its_strongest_boundary():
    text = "One two. Three four.\nFive six.\n\nSeven."
    assert [head(text, most, len) for most in (99, 35, 25, 15, 5, 2)] == [
        *(text, text[:32], text[:21]),
        *("One two.", "One", "On"),
    ]
    assert [tail(text, most, len) for most in (10, 20)] == ["Seven.", "Five six.\n\nSeven."]
    assert split_last("So:\n\n```\na\n\nb\n```\n") == ("So:\n\n", "```\na\n\nb\n```\n")


@given(st.lists(st.sampled_from([0, 0, 0, 1, 40])), st.integers(0, 60))
@settings(derandomize=True)
def test_aiming_finds_the_cut_that_trying_each_would(costs, most):
    lengths = list(range(1, len(costs) + 1))
    fitting = [length for length in lengths if sum(costs[:length]) <= most]
    assert _longest(lengths, most, lambda length: sum(costs[:length])) == max(fitting, default=0)


separators = st.sampled_from([" ", ". ", "\n", "\n\n", "", " [SEP]", "[RETURN] ", "é。"])


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(separators, min_size=20, max_size=150), st.integers(80, 200))
def test_every_character_is_kept_and_the_context_fits(gaps, budget):
    completion = "".join(f"w{n}{gap}" for n, gap in enumerate(gaps)) + "\n\nDone [CALL]."
    rows = convert_cot([{"prompt": "q [SEP]", "completion": completion}], TOKENIZER, max_context=budget)
    assert without_summaries(rows[0]["completion"]) == completion
    assert dry_run(rows, TOKENIZER).peak_context == [rows[0]["peak_context"]] <= [budget]


def test_with_no_model_a_block_keeps_its_end(capsys):
    tokenizer = bpe_tokenizer()
    [row] = convert_cot([{**ROW, "id": 7}], tokenizer, max_context=200)
    assert "[CALL]" not in tokenizer.get_vocab()
    assert row["completion"].startswith("<think>\n[CALL]Step 0") and row["id"] == 7
    assert row["completion"].endswith("It gives 841.[RETURN]\n</think>\n\nIt is 841.")
    blocks = re.findall(r"(?:^|\[RETURN])(.*?)\[SEP]", row["completion"], flags=re.DOTALL)
    assert len(blocks) > 5 and all(block.endswith("\n\n") for block in blocks[:-1])
    assert all(block.endswith(end) for block, end in zip(blocks[:-1], summaries(row["completion"]), strict=False))
    assert row["cot_context"] == dry_run([ROW], TOKENIZER).peak_context[0]
    assert f"from {row['cot_context']:,} tokens to {row['peak_context']}" in capsys.readouterr().out


def test_a_summarizer_is_given_the_last_summary_and_the_new_block():
    calls = []
    [row] = convert_cot([ROW], TOKENIZER, max_context=200, summarize=counted(calls))
    written = summaries(row["completion"])
    assert {problem for problem, _, _ in calls} == {"Square them."} and written[-1] == "Up to 841.\n\n"
    assert "".join(w.removeprefix(last) for (_, w, _), last in zip(calls, ["", *written], strict=False)) == THOUGHT


def test_a_summary_that_runs_long_gets_a_shorter_block_or_is_refused():
    def summarize(problem, work, max_tokens):
        return work[-max_tokens * 4 // 3 :]

    assert convert_cot([ROW], TOKENIZER, max_context=300, summarize=summarize)[0]["peak_context"] <= 300
    for summary in "x" * 500, " ", None:
        with pytest.raises(ValueError, match="Row 0: .*summary"):
            convert_cot([ROW], TOKENIZER, max_context=300, summarize=lambda *_, summary=summary: summary)


def test_summaries_in_the_data_are_used_in_each_of_their_forms():
    markup = "".join(f"<|block_start|>b{n}<|block_end|>\n<|summary_start|>s{n}<|summary_end|>" for n in (1, 2))
    kinds = ["block", "summary", "block", "summary", "answer"]
    segments = [{"type": kind, "text": text} for kind, text in zip(kinds, "b1 s1 b2 s2 A".split(), strict=True)]
    rows = [
        {"prompt": "q", "completion": markup + "A"},
        {"problem": "q", "segments": segments, "answer": "graded"},
        {"question": "q", "blocks": ["b1", "b2"], "summaries": ["s1", "s2"], "answer": "A"},
    ]
    expected = "[CALL]b1[SEP]s1\n\n[RETURN][CALL]b2[SEP]s2\n\n[RETURN]A"
    assert list(convert_cot(rows, TOKENIZER)["completion"]) == [expected] * 3


def test_columns_can_be_named_and_prompts_made_into_chat():
    tokenizer = chat_tokenizer("qwen3")
    rows = DatasetDict(test=Dataset.from_list([{"q": "Why?", "t": "So. Thus.", "a": 8}]))
    converted = convert_cot(rows, tokenizer, prompt_column="q", thought_column="t", answer_column="a", chat=True)
    [row] = converted["test"]
    assert row["prompt"] == [{"role": "user", "content": "Why?"}]
    assert without_summaries(row["completion"]) == "So. Thus.\n\n8" and row["completion"].endswith("[RETURN]\n\n8")
    assert len(tokenize_traces(converted, tokenizer)["test"]) == 1
    [row] = convert_cot([{"question": "Why?", "reasoning": "So.\n8"}], tokenizer, thought_column="reasoning")
    assert row["completion"].endswith("[RETURN]8")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"text": "a"}, "'text', but no value under"),
        ({"prompt": "q" * 300, "completion": "a\nb"}, "leaves too little"),
        ({"prompt": "q", "completion": "a</think>" + "b" * 300}, "cannot be cut"),
        ({"prompt": "q", "completion": "<|block_start|>a<|summary_end|>b"}, "not part of a whole block"),
        ({"prompt": "q", "blocks": ["a", "b", "c"], "summaries": ["s"]}, "3 blocks"),
        ({"prompt": "q", "completion": "Again.\n\n" * 200}, "recurs"),
        ({"prompt": "q", "completion": 3}, "must be text"),
        ({"prompt": 3, "completion": "a\nb"}, "must be text"),
        ({"question": "q", "reasoning": "a\nb", "answer": None}, "'reasoning', but no value under 'answer'"),
        ({"question": "q", "reasoning": "a\nb", "answer": float("nan")}, "no value under 'answer'"),
        ({"question": "q", "reasoning": "a\nb", "response": "c"}, "'response', but no value under 'answer'"),
        ({"messages": [{"role": "user"}, {"role": "assistant", "content": "a\nb"}]}, "user has no 'content'"),
        ({"messages": [{"role": "Assistant ", "content": "a\nb"}]}, "write it as 'assistant'"),
        ({**ROW, "cot_context": 1}, "already"),
        ("text", "not a dict"),
    ],
)
def test_a_bad_row_is_named_or_handed_over(row, cause):
    with pytest.raises(ValueError, match=f"(?s)Row 1: .*{cause}"):
        convert_cot([ROW, row], TOKENIZER, max_context=200)
    errors = []
    assert len(convert_cot([row, ROW], TOKENIZER, max_context=200, on_error=errors.append)) == len(errors) == 1


def transcript(field):
    messages = [{"role": "user", "content": "Look them up."}]
    for n in range(5):
        call = {"type": "function", "function": {"name": "look", "arguments": {"n": n}}}
        thought = {field: f"Now {n}."}
        messages.append({"role": "assistant", "content": "", **(thought if n != 2 else {}), "tool_calls": [call]})
        messages.append({"role": "tool", "content": "filler " * 30 + f"value {n}00"})
    return [*messages, {"role": "assistant", field: "Enough.", "content": "All found."}]


@pytest.mark.parametrize(
    ("template", "field"), [("qwen3", "reasoning_content"), ("gptoss", "thinking"), ("qwen2_5", "content")]
)
def test_an_agent_folds_its_tool_calls_and_results(template, field):
    tokenizer, messages, calls = chat_tokenizer(template), transcript(field), []
    budget = len(tokenizer.apply_chat_template(messages[:1])["input_ids"]) + 620
    rows = convert_cot([{"messages": messages}], tokenizer, max_context=budget, summarize=counted(calls))
    assert dry_run(rows, tokenizer).reductions[1:] == [1] * 5
    assert rows[0]["peak_context"] <= budget < rows[0]["cot_context"]
    assert all(f"value {n}00" in work and f"{{'n': {n}}}" in work for n, (_, work, _) in enumerate(calls))
    prompts = [tokenizer.decode(prompt) for prompt, _ in TraceEncoder(tokenizer)(rows[0])]
    assert [re.findall(r"value (\d)00", prompt) for prompt in prompts] == [[], *([str(n)] for n in range(5))]
    assert rows[0]["messages"][-1]["content"].endswith("All found.")
    assert len(tokenize_traces(rows, tokenizer, max_context=budget)) > 0


def test_an_erased_tool_result_is_not_tokenized_again(monkeypatch):
    tokenizer = chat_tokenizer("qwen3")
    [row] = convert_cot([{"messages": transcript("reasoning_content")}], tokenizer, summary_tokens=20)
    expected = [chat_prompt_ids(tokenizer, row["messages"][:index]) for index in range(1, 12, 2)]
    texts, encode = [], tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda text, **options: texts.append(text) or encode(text, **options))
    assert [prompt for prompt, _ in TraceEncoder(tokenizer)(row)] == expected
    assert max(text.count("filler " * 30) for text in texts) == 1


def test_an_agent_whose_template_drops_the_call_is_refused_before_any_summary():
    calls = []
    with pytest.raises(ValueError, match="drops the assistant's 'content'"):
        convert_cot([{"messages": transcript("content")}], chat_tokenizer("llama3_1"), summarize=counted(calls))
    assert not calls


def test_it_resumes_and_never_uses_a_stale_row(tmp_path):
    rows, path = [{**ROW, "prompt": f"q{n}", "raw": b"x"} for n in range(4)], tmp_path / "checkpoint"
    calls, fail_at = [], "q2"

    def summarize(problem, work, max_tokens):
        if problem == fail_at:
            raise ConnectionError
        return counted(calls)(problem, work, max_tokens)

    def run(**options):
        calls.clear()
        result = list(convert_cot(rows, TOKENIZER, summarize=summarize, **{"max_context": 300, **options}))
        return result, {problem for problem, _, _ in calls}

    with pytest.raises(ConnectionError):
        run(checkpoint=path)
    path.write_bytes(path.read_bytes()[:-9])
    fail_at = None
    whole = run(workers=3)[0]
    assert run(checkpoint=path) == (whole, {"q1", "q2", "q3"})
    assert run(checkpoint=path) == (whole, set())
    rows[0] = {**rows[0], "prompt": "new"}
    assert run(checkpoint=path)[1] == {"new"}
    assert len(run(checkpoint=path, max_context=250)[1]) == 4

    path.write_text("my notes")
    with pytest.raises(ValueError, match="not a checkpoint"):
        run(checkpoint=path)
    assert path.read_text() == "my notes"


def test_a_local_model_writes_the_summary():
    tokenizer = bpe_tokenizer()
    tokenizer.chat_template = CHAT_TEMPLATE
    model = plain_model(tokenizer, context=1024)
    wanted = iter([*tokenizer("Short.")["input_ids"], tokenizer.eos_token_id, *[5] * 100])
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor(next(wanted)), 99))
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    summarize = ModelSummarizer(model, tokenizer)
    assert summarize("q", "work", 10) == "Short."
    with pytest.raises(ValueError, match="had not finished"):
        summarize("q", "work", 10)


@pytest.fixture
def endpoint():
    """A chat endpoint on loopback, which refuses once it has answered `quota` requests."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            allowed = len(server.requests) < server.quota
            server.requests += [(self.path, dict(self.headers), request)] * allowed
            text = "<think>hm</think>Up to " + re.findall(r"\d+", request["messages"][0]["content"])[-1]
            choice = {"index": 0, "finish_reason": server.finish, "message": {"role": "assistant", "content": text}}
            body = json.dumps({"choices": [choice]} if allowed else {"error": {"message": "No credit"}}).encode()
            self.send_response(200 if allowed else 403)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.quota, server.finish = [], 1000, "stop"
    server.url = f"http://127.0.0.1:{server.server_port}/v1"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_an_endpoint_gets_only_the_key_that_was_given(endpoint, monkeypatch):
    for name in "OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID":
        monkeypatch.setenv(name, "private")
    assert EndpointSummarizer(endpoint.url, "m", temperature=0)("q", "at 12", 30) == "Up to 12"
    [(path, headers, request)] = endpoint.requests
    assert (path, request["model"], request["temperature"]) == ("/v1/chat/completions", "m", 0)
    assert "private" not in str(headers)
    endpoint.finish = "length"
    with pytest.raises(ValueError, match="short"):
        EndpointSummarizer(endpoint.url, "m")("q", "at 12", 30)
    with pytest.raises(ValueError, match="must be a URL"):
        EndpointSummarizer("", "m")


@pytest.fixture
def command(tmp_path):
    bpe_tokenizer().save_pretrained(tmp_path / "tokenizer")

    def run(source, *options, output="out.jsonl"):
        paths = [str(tmp_path / name) for name in (source, output)]
        return CliRunner().invoke(app, ["convert", *paths, "--tokenizer", str(tmp_path / "tokenizer"), *options])

    return run


def test_the_key_of_pencil_serve_is_not_sent_to_an_endpoint(command, endpoint, tmp_path, monkeypatch):
    (tmp_path / "in.jsonl").write_text(json.dumps(ROW))
    monkeypatch.setenv("PENCIL_API_KEY", "private")
    assert command("in.jsonl", "--max-context", "400", "--summarizer", "m", "--endpoint", endpoint.url).exit_code == 0
    assert endpoint.requests and not any("private" in str(headers) for _, headers, _ in endpoint.requests)


def test_the_command_resumes_after_the_endpoint_fails(command, endpoint, tmp_path):
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps({**ROW, "prompt": f"q{n}"}) for n in range(3)))
    options = ["--max-context", "400", "--summarizer", "m", "--endpoint", endpoint.url, "--api-key", "k", "--json"]
    assert command("in.jsonl", *options, output="whole.jsonl").exit_code == 0
    needed = len(endpoint.requests)
    endpoint.quota = needed + needed // 3
    failed = command("in.jsonl", *options)
    assert failed.exit_code == 1 and "No credit" in failed.stderr and not (tmp_path / "out.jsonl").exists()
    endpoint.quota = 1000
    report = json.loads(command("in.jsonl", *options).stdout)
    assert report["rows"] == 3 and report["peak_context"] <= 400 < report["cot_context"]
    assert len(endpoint.requests) == 2 * needed and "Bearer k" in endpoint.requests[-1][1].values()
    assert (tmp_path / "out.jsonl").read_text() == (tmp_path / "whole.jsonl").read_text()
    assert [path.name for path in tmp_path.glob("out*")] == ["out.jsonl"]
    assert "exists already" in command("in.jsonl").stderr


def test_the_command_reads_each_format_and_can_skip_rows(command, tmp_path):
    rows = [ROW, {"prompt": "q", "completion": None}]
    (tmp_path / "in.JSON").write_text(json.dumps(rows, indent=1), encoding="utf-8-sig")
    (tmp_path / "lines.json").write_text("\r\n".join(map(json.dumps, rows)))
    (tmp_path / "array.ndjson").write_text(json.dumps(rows, indent=1), encoding="utf-8-sig")
    Dataset.from_list(rows).to_parquet(tmp_path / "in.parquet")
    Dataset.from_list(rows).save_to_disk(tmp_path / "folder")
    assert "error: Row 1" in command("in.JSON").stderr
    for source in "in.JSON", "lines.json", "array.ndjson", "in.parquet", "folder":
        result = command(source, "--skip-bad-rows", output=f"{source}.jsonl")
        assert "Skipped 1" in result.stdout and "skipped: Row 1" in result.stderr
    assert len({path.read_text() for path in tmp_path.glob("*.jsonl")}) == 1


def test_real_thoughts(corpus):
    folder = corpus / "reasoning"
    [long] = map(json.loads, (folder / "long_thought.jsonl").read_text().splitlines())
    [row] = convert_cot([long], TOKENIZER, max_context=3000)
    assert without_summaries(row["completion"]) == long["cot"] and row["peak_context"] <= 3000

    short = list(map(json.loads, (folder / "gsm8k_300.jsonl").read_text().splitlines()[:40]))
    for source, row in zip(short, convert_cot(short, TOKENIZER), strict=True):
        assert without_summaries(row["completion"]) == source["answer"]
        assert re.search(r"\[RETURN]#### \S+$", row["completion"])

    for path in folder.glob("blocks_*.json"):
        source = json.loads(path.read_text())
        [row] = convert_cot([source], TOKENIZER)
        given = [segment["text"].strip() + "\n\n" for segment in source["segments"] if segment["type"] == "summary"]
        assert summaries(row["completion"]) == given and row["peak_context"] < row["cot_context"]


def test_a_short_thought_is_its_own_summary():
    [row] = convert_cot([{"prompt": "6 x 7?", "reasoning": "It is 42.", "answer": "42"}], TOKENIZER)
    assert row["completion"] == "[CALL]It is 42.[SEP]It is 42.[RETURN]\n\n42"
