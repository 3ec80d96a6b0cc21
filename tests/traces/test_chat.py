"""Chat data trains as the template renders it, and in the contexts that generation gives."""

import json
import re

import pytest
from datasets import Dataset, load_dataset
from tiny_text import CHAT_TEMPLATE, chat_tokenizer, enabled, sentencepiece_tokenizer, trl_templates

from pencil_hf import chat_prompt_ids, dry_run, escape, tokenize_traces
from pencil_hf.core.markers import marker_ids
from pencil_hf.traces.chat import end_of_turn_id
from pencil_hf.traces.encoding import TraceEncoder

FIRST, SECOND = "[CALL]which tool?[SEP]use it[RETURN]", "[CALL]4 + 4[SEP]eight[RETURN]"
ASK = {"role": "user", "content": "Double four."}
RESULT = {"role": "tool", "name": "twice", "tool_call_id": "abcdefghi", "content": "result-8"}
PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer", "description": "Any."}}, "required": ["x"]}
TOOLS = [{"type": "function", "function": {"name": "twice", "description": "Doubles.", "parameters": PARAMETERS}}]


def says(content="", **fields):
    return {"role": "assistant", "content": content, **fields}


def calling(arguments=None, **fields):
    function = {"name": "twice", "arguments": {"x": 4321} if arguments is None else arguments}
    return says(tool_calls=[{"id": "abcdefghi", "type": "function", "function": function}], **fields)


def thinking(text):
    return {"reasoning_content": text, "thinking": text}


def texts(tokenizer, messages, **columns):
    turns = TraceEncoder(tokenizer)({"messages": messages, **columns})
    return [(tokenizer.decode(prompt), tokenizer.decode(reply)) for prompt, reply in turns]


def learned(rows, markers):
    """Each label of the rows, with the context from which it is predicted."""
    pairs = []
    for row in rows:
        context = []
        for token, label in zip(row["input_ids"], row["labels"], strict=True):
            if label != -100:
                pairs.append((context, label))
            if token == markers.ret:
                sep = len(context) - 1 - context[::-1].index(markers.sep)
                call = sep - 1 - context[:sep][::-1].index(markers.call)
                context = context[:call] + context[sep + 1 :]
            else:
                context = [*context, token]
    return pairs


# From the most that a template may be able to show, to the least. Each with the text that must be learned.
CONVERSATIONS = {
    "thoughts and a call": (
        [ASK, calling(**thinking(FIRST)), RESULT, says("It is 8.", **thinking(SECOND))],
        [FIRST, "twice", "4321", SECOND, "It is 8."],
    ),
    "a call": ([ASK, calling(), RESULT, says(f"{SECOND} It is 8.")], ["twice", "4321", SECOND, "It is 8."]),
    "text": ([ASK, says(f"{FIRST} Well."), ASK, says(f"{SECOND} It is 8.")], [FIRST, "Well.", SECOND, "It is 8."]),
}
MUST_TRAIN = {
    "thoughts and a call": r"qwen3(_v2|_5_\w+|_6)?|deepseek_r1_distill(_v2)?|gptoss|gemma4(_v[3-57-9]|_v10)?",
    "a call": r"llama3_[12]|qwen2_5|deepseekv3",
    "text": r"(?!diffusion).*",
}
# Once it is over, these render a turn or its prompt with another thought's opening, or none. Its end still agrees.
REWRITING = r"deepseek|gemma4|glm(4_7|5)|gptoss|laguna|lfm2|mistral|nemotron|olmo3_think"


@pytest.mark.parametrize("template", trl_templates())
def test_every_template_trains_as_rendered_or_is_refused(template):
    tokenizer = chat_tokenizer(template)
    render = lambda messages, **more: tokenizer.apply_chat_template(  # noqa: E731
        messages, tools=TOOLS, tokenize=False, enable_thinking=True, **more
    )
    for name, (messages, due) in CONVERSATIONS.items():
        try:
            turns = texts(tokenizer, messages, tools=TOOLS, chat_template_kwargs={"enable_thinking": True})
        except ValueError as error:
            assert "chat template" in str(error)
            assert not re.fullmatch(MUST_TRAIN[name], template) or template.endswith("_training"), error
            continue
        replies = "".join(reply for _, reply in turns)
        assert re.search(".*".join(map(re.escape, due)), replies, re.DOTALL)
        assert "result-8" not in replies and "Double four" not in replies
        for (prompt, reply), index in zip(turns, (1, 3), strict=True):
            history = json.loads(json.dumps(messages[:index]).replace(FIRST, "use it"))
            try:
                expected, whole = render(history, add_generation_prompt=True), render([*history, messages[index]])
            except Exception:
                continue  # it wants its messages in another form
            if "Double four" in expected and ("4321" in whole or name == "text"):
                assert prompt == expected
                text, whole = (text.rstrip().removesuffix(tokenizer.eos_token) for text in (prompt + reply, whole))
                if re.match(REWRITING, template) and (not whole.startswith(prompt) or "[CALL]" not in whole):
                    text, whole = (re.split("twice|Well|It is", text)[-1] for text in (text, whole))
                assert text == whole


@pytest.mark.parametrize(
    ("template", "end", "reply"),
    [
        ("qwen3", "<|im_end|>", "<think>\n{}\n</think>\n\nIt is 8.<|im_end|>"),
        ("qwen3_5_think", "<|im_end|>", "{}\n</think>\n\nIt is 8.<|im_end|>"),
        ("deepseek_r1_distill", "<｜end▁of▁sentence｜>", "{}\n</think>\n\nIt is 8.<｜end▁of▁sentence｜>"),
        ("deepseek_r1_distill_v2", "<end>", "<think>\n{}\n</think>\n\nIt is 8.<｜end▁of▁sentence｜>"),
        ("olmo3_think", "<end>", "{}</think>It is 8.<end>"),
        ("glm4_7", "<end>", "{}</think>It is 8.<end>"),
        ("gemma4", "<end>", "<|channel>thought\n{}\n<channel|>It is 8.<turn|>"),
        (
            "gptoss",
            "<|return|>",
            "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>It is 8.<|return|>",
        ),
    ],
)
def test_a_thought_is_learned_under_any_of_its_names(template, end, reply):
    tokenizer = chat_tokenizer(template, end)
    turns = [says("It is 8.", **{name: SECOND}) for name in ("reasoning_content", "thinking", "reasoning")]
    turns.append(says([{"type": "thinking", "thinking": SECOND}, {"type": "text", "text": "It is 8."}]))
    if template.startswith(("qwen", "deepseek")):
        turns.append(says(f"<think>\n{SECOND}\n</think>\n\nIt is 8."))
    prompt = tokenizer.apply_chat_template([ASK], add_generation_prompt=True, tokenize=False)
    for turn in turns:
        assert texts(tokenizer, [ASK, turn]) == [(prompt, reply.format(SECOND))]


@pytest.mark.parametrize(
    ("template", "messages", "cause"),
    [
        ("llama3_1", [ASK, says("8", reasoning_content="8")], "drops .*reasoning_content"),
        ("llama3_1", [ASK, calling(content="twice")], "drops the assistant's 'content' from a message with 'tool_c"),
        ("gemma3", [ASK, calling()], "drops the call of 'twice'"),
        ("gptoss", [ASK, says(tool_calls=calling()["tool_calls"] * 2)], "drops the call of 'twice'"),
        ("phi3", [ASK, says("a"), RESULT, says("b")], "drops the 'tool' message"),
        ("qwen3_5_nothink", [ASK, says("<think>\na\n</think>\n\nb")], "<think>.*enable_thinking"),
        ("gemma4_v6", [ASK, says("b", thinking="a")], "enable_thinking"),
        ("gemma3", [ASK, ASK, says("a")], "roles must alternate"),
        ("qwen3", [{"role": "user", "content": [{"type": "image"}]}, says("a")], "'image'"),
        ("qwen3", [ASK, says("a", reasoning_content="b", thinking="c")], "different thoughts"),
        ("qwen3", [ASK, calling("{x")], "'arguments' is text, but not JSON"),
        ("qwen3", [ASK, says("a<|endoftext|>b")], "would stop"),
        ("qwen3", [ASK, says("a", thinking="[CALL]"), ASK, says("[SEP]b[RETURN]")], "has no .CALL"),
        ("qwen3", [ASK, says("[SEP]a[RETURN]", thinking="[CALL]"), ASK, says("b")], "no longer shows"),
        ("qwen3", [ASK], "no message from the assistant"),
    ],
)
def test_what_cannot_be_trained_is_refused_with_its_cause(template, messages, cause):
    with pytest.raises(ValueError, match=f"(?s)Row 0: .*{cause}"):
        tokenize_traces([{"messages": messages}], chat_tokenizer(template))


@pytest.mark.parametrize("template", ["qwen3", "qwen2_5", "gptoss", "gemma4", "llama3_1"])
def test_training_sees_the_contexts_of_generation(template):
    tokenizer = chat_tokenizer(template)
    markers = marker_ids(tokenizer)
    messages = [ASK, says(f"{FIRST} Well."), ASK, calling(), RESULT, says(f"{SECOND} So."), ASK, says("No.")]
    runs = []
    for index, (_, reply) in zip((1, 3, 5, 7), TraceEncoder(tokenizer)({"messages": messages}), strict=True):
        survived = json.loads(json.dumps(messages[:index]).replace(FIRST, "use it").replace(SECOND, "eight"))
        prompt = tokenizer.apply_chat_template(survived, add_generation_prompt=True)["input_ids"]
        assert prompt == chat_prompt_ids(tokenizer, survived) == chat_prompt_ids(tokenizer, messages[:index])
        runs.append({"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply})
    for window in 7, 1000:
        rows = tokenize_traces([{"messages": messages}], tokenizer, window=window)
        assert learned(rows, markers) == learned(runs, markers)


def test_a_call_spans_turns_and_erases_a_tool_result():
    tokenizer = chat_tokenizer("qwen2_5", "<|im_end|>")
    messages = [ASK, calling(content="[CALL]Ask."), RESULT, says("[SEP]Eight.[RETURN] Right?"), ASK, says("Yes.")]
    [row] = tokenize_traces([{"messages": messages}], tokenizer)
    pairs = learned([row], marker_ids(tokenizer))
    assert "result-8" in tokenizer.decode(row["input_ids"])
    assert "result-8" not in tokenizer.decode([label for _, label in pairs])
    after = tokenizer.apply_chat_template([ASK, says("Eight. Right?"), ASK, says("Yes.")], tokenize=False)
    assert tokenizer.decode(pairs[-1][0]) + "<|im_end|>\n" == after
    assert chat_prompt_ids(tokenizer, messages[:5]) in [context for context, _ in pairs]


def test_marker_text_from_anyone_but_the_assistant_stays_text():
    tokenizer, text = chat_tokenizer("qwen2_5"), "a [CALL] b [SEP] c [RETURN]"
    parts = [{"type": "text", "text": "[SE"}, {"type": "text", "text": "P]"}]
    tools = [{"type": "function", "function": {"name": "twice", "description": text}}]
    messages = [{"role": "system", "content": text}, {"role": "user", "content": text}, calling({text: text})]
    messages.append({**RESULT, "content": text})
    ids = chat_prompt_ids(tokenizer, messages, tools)
    rendered = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(ids) == rendered
    [row] = tokenize_traces([{"messages": [*messages, says("a")], "tools": tools}], tokenizer)
    assert row["input_ids"][: len(ids)] == ids and not set(row["input_ids"]) & set(marker_ids(tokenizer))

    escaped = [{"role": "user", "content": escape(text)}]
    stock = tokenizer.apply_chat_template(escaped, add_generation_prompt=True)["input_ids"]
    assert chat_prompt_ids(tokenizer, escaped) == stock
    tokenizer = chat_tokenizer("gemma3")
    assert marker_ids(tokenizer).sep not in chat_prompt_ids(tokenizer, [{"role": "user", "content": parts}])


@pytest.mark.parametrize("template", ["qwen3", "gemma3", "llama3", "smolvlm"])
def test_content_may_be_text_or_a_list(template):
    tokenizer, plain = chat_tokenizer(template), [ASK, says(SECOND)]
    lists = [{**message, "content": [{"type": "text", "text": message["content"]}]} for message in plain]
    [(prompt, reply)] = texts(tokenizer, lists)
    assert [(prompt, reply)] == texts(tokenizer, plain)
    assert "Double four." in prompt and SECOND in reply and "type" not in prompt + reply


def test_a_row_is_the_same_wherever_it_stands_and_however_it_is_stored(tmp_path):
    tokenizer = chat_tokenizer("qwen3")
    other = [{"type": "function", "function": {"name": "twice", "parameters": {"properties": {"y": {"type": "str"}}}}}]
    rows = [
        {"messages": [ASK, says(SECOND)]},
        {"messages": [ASK, says(SECOND)], "chat_template_kwargs": {"enable_thinking": False}},
        {"messages": [ASK, calling(reasoning_content=FIRST), RESULT, says("8")], "tools": TOOLS},
        {"messages": [ASK, calling({"y": "z"})], "tools": other},
    ]
    expected = [result for row in rows for result in tokenize_traces([row], tokenizer)]
    assert expected[0] != expected[1]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    columns = {name: [row.get(name) for row in rows] for name in ("messages", "tools", "chat_template_kwargs")}
    as_text = [{name: json.dumps(value) for name, value in row.items()} for row in rows]
    loaded = load_dataset("json", data_files=str(tmp_path / "rows.jsonl"), cache_dir=tmp_path)["train"]
    for dataset in rows, as_text, loaded, Dataset.from_dict(columns, on_mixed_types="use_json"):
        assert list(tokenize_traces(dataset, tokenizer)) == expected
        assert dry_run(dataset, tokenizer).prompt_tokens == dry_run(rows, tokenizer).prompt_tokens
    # Arrow's own structs also put keys into one order, so they can give back the text but for that.
    structs = tokenize_traces(Dataset.from_dict(columns), tokenizer)
    assert [sorted(tokenizer.decode(ids)) for ids in structs["input_ids"]] == [
        sorted(tokenizer.decode(row["input_ids"])) for row in expected
    ]
    assert texts(tokenizer, [ASK, calling('{"x":null}')]) == texts(tokenizer, [ASK, calling({"x": None})])
    assert '{"x": null}' in texts(tokenizer, [ASK, calling({"x": None})])[0][1]


def test_chat_rows_of_each_form_agree():
    tokenizer = enabled(tokenizer=sentencepiece_tokenizer())[1]
    tokenizer.chat_template = CHAT_TEMPLATE
    forms = [{"prompt": [ASK], "completion": SECOND}, {"prompt": [ASK], "completion": [says(SECOND + "</s>")]}]
    rows = list(tokenize_traces([*forms, {"messages": [ASK, says(SECOND)]}], tokenizer))
    assert rows == [rows[0]] * 3
    assert rows[0]["input_ids"] == tokenizer.apply_chat_template([ASK, says(SECOND)])["input_ids"]


def test_the_token_at_which_generation_must_stop():
    tokenizer = chat_tokenizer("gemma3")
    assert end_of_turn_id(tokenizer) == tokenizer.convert_tokens_to_ids("<end_of_turn>")
    for other in chat_tokenizer("qwen3", "<|im_end|>"), chat_tokenizer("glm4_7"), enabled()[1]:
        assert end_of_turn_id(other) is None
