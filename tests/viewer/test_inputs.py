"""What `view` takes, and what it refuses."""

import pytest
import torch
from tiny_text import CHAT_TEMPLATE, enabled

from pencil_hf import view, word_tokenizer
from pencil_hf.traces.encoding import TraceEncoder
from pencil_hf.viewer.page import MAX_TOKENS

WORDS = word_tokenizer("abcdefgh")
TRACE = "[CALL] a [SEP] b [RETURN]"
CHAT = [{"role": "user", "content": "fib 2"}]
REPLY = [{"role": "assistant", "content": TRACE}]


@pytest.fixture(scope="module")
def chat_tokenizer():
    _, tokenizer = enabled()
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer


def test_tensors_lists_and_text_give_one_page():
    ids = WORDS.encode(TRACE + " <|endoftext|>", add_special_tokens=False)
    inputs = WORDS("h", return_tensors="pt")["input_ids"]
    page = view(WORDS, "h", TRACE)
    assert view(WORDS, inputs, [ids]) == view(WORDS, inputs[0], torch.tensor(ids)) == page
    assert view(WORDS, WORDS("h"), list(torch.tensor(ids))) == page
    assert view(WORDS, WORDS(["h"], padding="max_length", max_length=5, return_tensors="pt"), tuple(ids)) == page


def test_the_outputs_of_the_tokenizer_and_of_generate():
    model, tokenizer = enabled()
    inputs = tokenizer("fib 2", return_tensors="pt")
    settings = {"pencil": True, "max_new_tokens": 3, "return_dict_in_generate": True}
    out = model.generate(**inputs, **settings, output_trace=True)
    assert view(tokenizer, inputs, out) == view(tokenizer, "fib 2", out.traces[0])
    with pytest.raises(ValueError, match="output_trace=True"):
        view(tokenizer, inputs, model.generate(**inputs, **settings))


def test_chat_messages_are_read_as_in_training(chat_tokenizer):
    prompt, trace = next(TraceEncoder(chat_tokenizer)({"prompt": CHAT, "completion": REPLY}))
    page = view(chat_tokenizer, prompt, trace, trace)
    assert view(chat_tokenizer, CHAT, REPLY, TRACE) == view(chat_tokenizer, prompt, trace, REPLY) == page
    with pytest.raises(ValueError, match="2 turns"):
        view(chat_tokenizer, CHAT, REPLY + CHAT + REPLY)


def test_a_prompt_is_shown_as_the_model_sees_it():
    rest = "[SEP] e [RETURN]"
    assert view(WORDS, "a [CALL] b [CALL] c [SEP] d [RETURN]", rest) == view(WORDS, "a [CALL] b d", rest)


@pytest.mark.parametrize(
    ("prompt", "trace", "cause"),
    [
        ([[1], [1]], [6], "has 2 rows"),
        (WORDS(["a", "b"]), [6], "has 2 rows"),
        ([0, 1, 6], [6], "starts with padding"),
        ([1], None, "output_trace=True"),
        ("h", "unknown", "Cannot show this trace"),
        (CHAT, "a", "Cannot show this prompt"),
        (["a", "b"], "a", "prompt must be text, chat messages or token ids"),
        ({"prompt": "a"}, "a", "prompt must be text"),
        ("h", torch.ones(3), "trace must be text"),
        ("h", [-100, 6], "not labels"),
        ([1], range(MAX_TOKENS + 1), "holds up to 2,000,000"),
    ],
)
def test_refusals(prompt, trace, cause):
    with pytest.raises(ValueError, match=cause):
        view(WORDS, prompt, trace)


def test_saving_overwrites_nothing(tmp_path):
    (tmp_path / "run.html").write_text("mine")
    with pytest.raises(FileExistsError):
        view(WORDS, "h", "a").save(tmp_path / "run.html")
    assert (tmp_path / "run.html").read_text() == "mine"
