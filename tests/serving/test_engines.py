"""The same replies through all three engines, by the official client."""

import os
import signal
import time
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from pencil_hf import PencilLogitsProcessor, chat_prompt_ids, reduce
from pencil_hf.cli import app
from pencil_hf.core.rule import Markers, find_reduction
from pencil_hf.engine.engine import FinishEvent, TokenEvent
from pencil_hf.engine.remote.engine import RemoteEngine
from pencil_hf.serving.model import load

ENGINES = pytest.mark.parametrize("kind", ["embedded", "llama", "vllm"])
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # what the client says of /v1/completions
IDS = {"return_token_ids": True}


def user(text):
    return [{"role": "user", "content": text}]


def needs_logit_bias(kind):
    if kind == "vllm" and os.environ.get("PENCIL_VLLM_KERNELS"):
        pytest.skip("the stand-in kernels have no logit_bias")


@ENGINES
def test_greedy_sat_equals_generate(kind, servers, sat_prompts, generate):
    served = servers(kind, "sat")
    reply = served.client.completions.create(model="m", prompt=sat_prompts, extra_body=IDS)
    runs = [generate("sat", prompt) for prompt in sat_prompts]
    for choice, run, prompt in zip(reply.choices, runs, sat_prompts, strict=True):
        assert choice.token_ids == run.traces[0]
        assert choice.text == " " + served.tokenizer.decode(run.contexts[0][len(prompt) : -1])
        assert choice.finish_reason == "stop"
    assert reply.usage.completion_tokens == sum(run.generated_tokens[0] for run in runs)
    assert reply.usage.reductions == sum(run.reductions[0] for run in runs) > 0
    assert reply.usage.peak_context == max(run.peak_context[0] for run in runs)
    assert reply.usage.prompt_tokens == sum(map(len, sat_prompts))


@ENGINES
@pytest.mark.parametrize(
    ("question", "content", "reasoning", "finish"),
    [
        ("sum", "So é4; 5 ✓", "[CALL] 1; [CALL] 2;[SEP] 3[RETURN][SEP] é4; 5[RETURN]", "stop"),
        ("why", "d; e", "a[CALL] b;[SEP] c[RETURN]", "stop"),
        ("half", "So", "[CALL] x y", "length"),
    ],
)
def test_greedy_chat_equals_generate(kind, question, content, reasoning, finish, servers, generate):
    served = servers(kind, "chat")
    create, more = served.client.chat.completions.create, {**IDS, "include_reasoning": True}
    run = generate("chat", chat_prompt_ids(served.tokenizer, user(question)))
    (choice,) = create(model="m", messages=user(question), extra_body=more).choices
    assert choice.token_ids == run.traces[0]
    assert (choice.message.content, choice.message.reasoning, choice.finish_reason) == (content, reasoning, finish)

    plain = create(model="m", messages=user(question))
    assert plain.choices[0].message.model_dump(exclude_none=True) == {"role": "assistant", "content": content}
    assert (plain.choices[0].finish_reason, plain.usage.completion_tokens) == (finish, run.generated_tokens[0])

    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = create(model="m", messages=user(question), extra_body=more, **options)
    deltas = [chunk.choices[0].delta for chunk in chunks]
    assert "".join(delta.content for delta in deltas) == content
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == reasoning
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [finish]
    assert last.usage == plain.usage


@ENGINES
def test_budget_and_stop_strings(kind, servers):
    create = servers(kind, "chat").client.chat.completions.create
    cut = create(model="m", messages=user("sum"), max_completion_tokens=9)
    assert (cut.choices[0].message.content, cut.choices[0].finish_reason) == ("So", "length")
    assert cut.usage.completion_tokens == 9
    for question, content in ("sum", "So é4"), ("why", "d"):  # Both have a ";" in a thought first.
        (choice,) = create(model="m", messages=user(question), stop=";").choices
        assert (choice.message.content, choice.finish_reason) == (content, "stop")


@ENGINES
@pytest.mark.parametrize("settings", [{}, {"repetition_penalty": 1.5}], ids=str)
def test_an_unmatched_return_is_forbidden(kind, settings, servers, generate):
    needs_logit_bias(kind)
    prompts = [[10 + row, 40, 70 + row] for row in range(8)]
    create = servers(kind, "wild").client.completions.create
    reply = create(model="m", prompt=prompts, max_tokens=30, extra_body=IDS | settings)
    runs = [generate("wild", prompt, max_new_tokens=30, **settings) for prompt in prompts]
    assert [choice.token_ids for choice in reply.choices] == [run.traces[0] for run in runs]
    unguarded = PencilLogitsProcessor(servers(kind, "wild").model.config, allow_unmatched_return=True)
    free = [generate("wild", prompt, max_new_tokens=30, logits_processor=[unguarded], **settings) for prompt in prompts]
    assert [run.traces for run in free] != [run.traces for run in runs]


@ENGINES
@pytest.mark.parametrize("settings", [{"temperature": 0.8}, {"temperature": 1.5, "top_k": 3, "top_p": 0.9}], ids=str)
def test_sampling_follows_the_model(kind, settings, servers, folders):
    """Pairs of tokens: one closes the prompt's call or not, and after it a [RETURN] may be forbidden."""
    needs_logit_bias(kind)
    stock = AutoModelForCausalLM.from_pretrained(folders("wild"), trust_remote_code=False)
    markers = Markers.from_config(stock.config)
    prompt = [20, markers.call, 30, markers.sep, 40]

    @torch.no_grad()
    def chances(tokens):
        context = reduce(tokens, markers)
        logits = stock(torch.tensor([context])).logits[0, -1].double() / settings["temperature"]
        if not find_reduction(context, markers):
            banned.append(logits.softmax(0)[markers.ret].item())
            logits[markers.ret] = -torch.inf
        best, order = logits.sort(descending=True)
        best = best[: settings.get("top_k")].softmax(0)
        best = best[best.cumsum(0) - best < settings.get("top_p", 2)]
        return dict(zip(order.tolist(), (best / best.sum()).tolist(), strict=False))

    banned = []
    firsts = {first: p for first, p in chances(prompt).items() if p > 0.01}
    expected = {
        (first, second): p * q for first, p in firsts.items() for second, q in chances([*prompt, first]).items()
    }
    assert firsts[markers.ret] > 0.1 and max(banned) > 0.1  # or the ban would go untested

    create, counts, total = servers(kind, "wild").client.completions.create, Counter(), 512
    for seed in range(total // 128):
        reply = create(model="m", prompt=prompt, max_tokens=2, n=128, seed=seed, extra_body=IDS | settings)
        counts.update(tuple(choice.token_ids) for choice in reply.choices)
    assert (markers.ret, markers.ret) not in counts
    common = [pair for pair, p in expected.items() if p * total >= 5]
    seen, due = [counts[pair] for pair in common], [expected[pair] * total for pair in common]
    rest = max(total - sum(due), 1e-6)
    assert len(common) > 2 and chisquare([*seen, total - sum(seen)], [*due, rest]).pvalue > 1e-4


@pytest.mark.parametrize("kind", ["llama", "vllm"])
def test_another_vocabulary_is_refused(kind, urls, models, folders):
    with pytest.raises(ValueError, match="another vocabulary"):
        RemoteEngine(*models("chat"), urls(kind, "sat"))
    model, tokenizer = load(str(folders("sat")), weights=False)
    backend = tokenizer.backend_tokenizer
    respelled = backend.from_str(backend.to_str().replace('"True"', '"Yes"'))
    with pytest.raises(ValueError, match="spells the tokens"):
        RemoteEngine(model, type(tokenizer)(tokenizer_object=respelled), urls(kind, "sat"))


@pytest.mark.parametrize("kind", ["llama", "vllm"])
def test_eval_gives_the_same_result_on_a_remote_engine(kind, urls, monkeypatch):
    command, url = ["eval", "sat", "--sizes", "4", "--count", "2", "--json"], urls(kind, "sat")
    local = CliRunner().invoke(app, command)
    monkeypatch.delattr("pencil_hf.engine.engine.Engine.step")
    remote = CliRunner().invoke(app, [*command, "--engine", url])
    assert (remote.exit_code, remote.stdout) == (0, local.stdout) and '"accuracy": 1.0' in local.stdout


def test_a_run_moves_on_when_its_replica_hangs(start_llama, urls, models, sat_prompts, generate, monkeypatch):
    with start_llama("sat") as hung, RemoteEngine(*models("sat"), [hung.url, urls("llama", "sat")]) as engine:
        monkeypatch.setattr("pencil_hf.engine.remote.replica.HEALTH_TIMEOUT", 1)
        hung.process.send_signal(signal.SIGSTOP)
        run = engine.add_request(sat_prompts[0], output_trace=True)
        while engine.has_unfinished_requests():
            engine.step()
        assert run.trace == generate("sat", sat_prompts[0]).traces[0] and not engine.replicas[0].is_up


def test_a_run_moves_on_when_its_replica_dies(start_llama, models, sat_prompts, generate):
    with (
        start_llama("sat") as first,
        start_llama("sat") as second,
        RemoteEngine(*models("sat"), [first.url, second.url], patience=0.2) as engine,
    ):
        runs = [engine.add_request(prompt) for prompt in sat_prompts]
        written, reasons = {run: [] for run in runs}, {}
        while engine.has_unfinished_requests():
            for event in engine.step():
                if type(event) is TokenEvent:
                    written[event.sequence] += event.tokens
                elif type(event) is FinishEvent:
                    reasons[event.sequence] = event.reason
            if written[runs[0]] and first.process.poll() is None:
                assert engine.replicas[0].taken
                first.kill()
        assert list(written.values()) == [generate("sat", prompt).traces[0] for prompt in sat_prompts]
        assert set(reasons.values()) == {"end"}
        assert [replica.is_up for replica in engine.replicas] == [False, True]

        second.kill()
        lost = engine.add_request(sat_prompts[0])
        while engine.has_unfinished_requests():
            engine.step()
        assert lost.stop_reason == "error" and isinstance(lost.error, ConnectionError)

        with start_llama("sat", port=first.port):
            while not engine.replicas[0].is_up:
                time.sleep(0.05)
            again = engine.add_request(sat_prompts[0], max_new_tokens=5)
            while engine.has_unfinished_requests():
                engine.step()
            assert again.stop_reason == "budget"


def test_a_remote_engine_refuses_what_it_cannot_follow(urls, models):
    with RemoteEngine(*models("sat"), urls("llama", "sat")) as engine:
        with pytest.raises(NotImplementedError, match="NoRepeatNGram"):
            engine.add_request([1], no_repeat_ngram_size=2)
        with pytest.raises(NotImplementedError, match="min_new_tokens"):
            engine.add_request([1], min_new_tokens=2)


@pytest.mark.parametrize("weights", [True, False])
def test_a_folder_does_not_pass_for_the_bundled_model_of_its_name(tmp_path, monkeypatch, weights):
    assert load("sat", weights=weights)[0].config.pencil_task["task"] == "sat"
    monkeypatch.chdir(tmp_path)
    load("qbf")[0].config.save_pretrained("sat")
    with pytest.raises(ValueError, match="both a folder and a bundled model"):
        load("sat", weights=weights)
