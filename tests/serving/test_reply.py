"""What a client sees, against a naive reading of the whole run."""

from random import Random

import pytest
from tiny_text import bpe_tokenizer, enabled, sentencepiece_tokenizer

from pencil_hf import reduce
from pencil_hf.core.markers import marker_ids
from pencil_hf.core.sequence import SamplingParams, Sequence
from pencil_hf.serving.reply import Reply

PIECES = ["[CALL]", "[CALL]", "[SEP]", "[SEP]", "[RETURN]", "[RETURN]", "[RETURN]", "a", " b", ";", "\n", "é", "✓"]


def naive(tokenizer, prompt, tokens, stop, is_chat):
    """The content, and how many tokens it took."""
    markers = marker_ids(tokenizer)
    for count in range(len(tokens) + 1):
        run = Sequence(prompt, markers, SamplingParams())
        for token in tokens[:count]:
            run.append(token)
        settled = [*run.context, markers.call].index(markers.call)
        before = [] if is_chat else prompt
        text = tokenizer.decode(before + run.context[run.given : settled]).removeprefix(tokenizer.decode(before))
        if is_chat and not text.strip() and count < len(tokens):
            continue  # A thought may yet open.
        if is_chat and text.lstrip().startswith("<think>"):
            text = text.partition("</think>")[2].lstrip("\n")
        for end in range(len(text) + 1):
            if found := [len(each) for each in stop if text[:end].endswith(each)]:
                return text[: end - max(found)], count
    return text, len(tokens)


@pytest.mark.parametrize("make", [bpe_tokenizer, sentencepiece_tokenizer])
def test_content_is_what_settles_however_tokens_arrive(make):
    tokenizer, rng = enabled(tokenizer=make())[1], Random(0)
    markers, stopped = marker_ids(tokenizer), 0
    for _ in range(300):
        is_chat = rng.random() < 0.5
        pieces = rng.choices(PIECES, k=rng.randrange(14))
        if is_chat and rng.random() < 0.5:
            pieces = ["<think>", *pieces[:5], "</think>", *pieces[5:]]
        prompt = tokenizer.encode("q" + rng.choice(["", "", "[CALL]t", "[CALL]t[SEP]u"]))
        tokens = tokenizer.encode("".join(pieces), add_special_tokens=False)
        stop = rng.choice([[], [";"], ["a b", "\n"], ["✓a"]])
        reply = Reply(Sequence(prompt, markers, SamplingParams()), prompt, tokenizer, stop, is_chat, True)
        content, at = "", 0
        while at < len(tokens):
            reply.follow(tokens[at : (at := at + rng.randint(1, 5))])
            content += reply.take().content
        reply.finish("end")
        content += reply.take().content
        assert (content, reply.run.generated_tokens) == naive(tokenizer, prompt, tokens, stop, is_chat), pieces
        stopped += reply.stop_reason == "stop"
        if not stop:
            is_open = markers.call in reduce(prompt + tokens, markers)
            assert reply.finish_reason == "length" or not is_open
            whole = Reply(reply.run, prompt, tokenizer, [], is_chat, False)
            whole.finish("end")
            assert (whole.take().content, whole.finish_reason) == (content, reply.finish_reason)
    assert stopped > 10


@pytest.mark.parametrize(
    ("written", "content", "reasoning", "finish"),
    [("a[CALL]b[SEP]c[RETURN]</think>\n\nd", "d", "a[CALL]b[SEP]c[RETURN]", "stop"), ("a b", "", "a b", "length")],
)
def test_a_prompt_may_open_the_thought(written, content, reasoning, finish):
    tokenizer = enabled()[1]
    prompt = tokenizer.encode("<assistant><think>\n")
    reply = Reply(Sequence(prompt, marker_ids(tokenizer), SamplingParams()), prompt, tokenizer, [], True, True)
    reply.follow(tokenizer.encode(written))
    reply.finish("end")
    delta = reply.take()
    assert (delta.content, delta.reasoning, reply.finish_reason) == (content, reasoning, finish)
