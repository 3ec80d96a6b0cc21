"""What the page is told about a run."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import MARKERS
from tiny_text import bpe_tokenizer, enabled, sentencepiece_tokenizer

from pencil_hf import word_tokenizer
from pencil_hf.core.rule import replay
from pencil_hf.viewer.spelling import Speller
from pencil_hf.viewer.timeline import first_departure, timeline

CALL, SEP, RETURN = MARKERS
TOKENS = st.lists(st.integers(1, 5), max_size=60)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(TOKENS)
def test_any_run_gives_the_contexts_of_the_rule_and_a_tree_in_order(tokens):
    events = timeline(tokens, MARKERS)
    for stop in range(len(tokens) + 1):
        alive = [tokens[index] for index in range(stop) if events.erased_at[index] >= stop]
        assert alive == replay([], tokens[:stop], MARKERS).context

    assert [call.start for call in events.calls] == [index for index, token in enumerate(tokens) if token == CALL]
    path = [None]
    for call in events.calls:
        # The parent is the nearest call before it that outlives it, and each subtree is one stretch.
        end = events.erased_at[call.start]
        around = [other for other in events.calls if other.start < call.start and events.erased_at[other.start] >= end]
        assert call.parent is (around[-1] if around else None)
        path[path.index(call.parent) + 1 :] = [call]


def test_a_tail_call_is_the_next_sibling():
    trace = [CALL, CALL, 4, SEP, CALL, 5, RETURN, SEP, 4, RETURN]
    outer, first, second = timeline([4, *trace], MARKERS).calls
    assert first.parent is second.parent is outer
    assert [(call.sep, call.ret) for call in (outer, first, second)] == [(None, None), (4, 7), (8, 10)]


@pytest.mark.parametrize(
    ("trace", "agreed"), [([1, 2, 3], None), ([9, 2, 3], 0), ([1, 2, 9], 2), ([1], 1), ([], 0), ([1, 2, 3, 4], 3)]
)
def test_first_departure(trace, agreed):
    assert first_departure(trace, [1, 2, 3]) == agreed


@pytest.mark.parametrize(
    ("new_tokenizer", "text"),
    [
        (lambda: enabled(tokenizer=bpe_tokenizer())[1], "[CALL] the 鉛筆✏️ é[SEP]  sum ,\n\tis[RETURN]"),
        (lambda: enabled(tokenizer=sentencepiece_tokenizer())[1], "[CALL] a b ,[SEP] a[RETURN]"),
        (lambda: word_tokenizer(["a", ",", "\n"]), " [CALL] a , \n [SEP] a [RETURN]"),
    ],
)
def test_the_pieces_spell_the_text(new_tokenizer, text):
    tokenizer = new_tokenizer()
    ids = tokenizer.encode(text, add_special_tokens=False)
    pieces = Speller(tokenizer)(ids)
    assert len(pieces) == len(ids)
    assert "".join(pieces) == text
