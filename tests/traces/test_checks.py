"""What no greedy model could learn is found before training."""

import pytest
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_text import fib_rows

from pencil_hf import Trace, dry_run, tokenize_traces, traced, word_tokenizer
from pencil_hf.tasks.vocabulary import tokens_in

WORDS = word_tokenizer("q a b c")


def row(completion, prompt="q"):
    return {"prompt": prompt, "completion": completion}


def contexts(words):
    """The context from which each word, and then the end token, is written."""
    context, found = [], [()]
    for word in words:
        if word == "[RETURN]":
            sep = len(context) - 1 - context[::-1].index("[SEP]")
            call = sep - 1 - context[:sep][::-1].index("[CALL]")
            context = context[:call] + context[sep + 1 :]
        else:
            context = [*context, word]
        found.append(tuple(context))
    return found


def calls(inner):
    body = st.lists(inner, max_size=2).map(" ".join)
    tails = st.lists(st.builds("{} [SEP] [CALL] {} [RETURN]".format, body, body), max_size=2).map(" ".join)
    return st.builds("[CALL] {} {} [SEP] {} [RETURN]".format, tails, body, body)


traces = st.lists(st.recursive(st.sampled_from("ab"), calls, max_leaves=6), max_size=3).map(" ".join)


@settings(derandomize=True, deadline=None, max_examples=150)
@given(traces, traces)
def test_loops_and_conflicts_are_those_of_a_naive_search(first, second):
    seen = [contexts(trace.split()) for trace in (first, second)]
    loops = [len(set(found)) < len(found) for found in seen]
    if any(loops):
        with pytest.raises(ValueError, match=f"Row {loops.index(True)}: .*recurs"):
            dry_run([row(first), row(second)], WORDS)
    else:
        assert bool(dry_run([row(first), row(second)], WORDS).conflicts) == (first.split() != second.split())


@pytest.mark.parametrize(
    ("completion", "blame"),
    [
        ("a [CALL] b c [SEP] [RETURN] c", r"'\[CALL\] b c' returns an empty answer at token 7"),
        ("[CALL] a b [SEP] [CALL] c [RETURN] [SEP] [CALL] a [RETURN] c", r"'\[CALL\] c' returns '\[CALL\] a'"),
    ],
)
def test_a_context_that_recurs_is_refused_unless_sampled(completion, blame):
    rows = [row("a", "b"), row(completion)]
    with pytest.raises(ValueError, match=f"Row 1: the call {blame}.*sampled=True"):
        tokenize_traces(rows, WORDS)
    assert len(tokenize_traces(rows, WORDS, sampled=True)) == len(dry_run(rows, WORDS, sampled=True).reductions) == 2
    with pytest.raises(ValueError, match="no .CALL"):
        tokenize_traces([row("a [RETURN]")], WORDS, sampled=True)


def test_a_conflict_names_both_rows_and_tokens():
    rows = [row("a"), row("[CALL] a [SEP] b [RETURN] a", "b"), row("[CALL] a [SEP] b [RETURN] c", "b"), row("a")]
    report = dry_run(Dataset.from_list(rows), WORDS)
    assert list(report.conflicts) == [2]
    assert "b b', it has 'c' and row 1 has 'a'" in str(report)
    assert not dry_run(rows, WORDS, sampled=True).conflicts


def test_the_unknown_words_of_all_rows_are_named():
    with pytest.raises(ValueError, match=r"Row 1: .*vocabulary: 'x', 'y,', '\\n'\.$"):
        dry_run([row("a"), row("[CALL]x y,[SEP] a[RETURN]"), row("a", "x\n")], WORDS)


@pytest.mark.parametrize("tells", [False, True])
def test_state_that_calls_share_outside_the_text_is_pointed_out(tells):
    graph = {"a": "bc", "b": "d", "c": "d", "d": ""}

    @traced(call=lambda node, seen: f" {node}", answer=lambda found: f" {' '.join(found) if tells else len(found)}")
    def visit(node, seen):
        seen.add(node)
        return [node, *(found for near in graph[node] if near not in seen for found in visit(near, seen))]

    with Trace() as trace:
        visit("a", set())
    rows = [row(str(trace))]
    report = dry_run(rows, word_tokenizer(rows))
    assert list(report.hidden_state) == ([] if tells else [0])
    assert ("'b' changes a set that 'c' is given" in str(report)) != tells
    assert len(tokenize_traces(rows, word_tokenizer(rows))) == len(Dataset.from_list(rows)) == 1


def test_a_change_that_is_undone_is_not_hidden_state():
    @traced(call=lambda n, path: f" {n}")
    def leaves(n, path):
        total = 0
        for step in "ab" * bool(n):
            path.append(step)
            total += leaves(n - 1, path)
            path.pop()
        return total or 1

    with Trace() as trace:
        leaves(3, [])
    assert not dry_run([row(str(trace))], word_tokenizer("q 0 1 2 3 4 8")).hidden_state


def test_word_tokenizer_takes_words_integers_text_and_rows():
    def words(given):
        vocabulary = word_tokenizer(given).get_vocab()
        return sorted(vocabulary, key=vocabulary.get)[6:]

    assert words(["b", "a", *range(2), "b"]) == words("b a 0 1") == words(["b a", 0, 1]) == ["b", "a", "0", "1"]
    rows = fib_rows([2, 1])
    assert words(rows) == words(Dataset.from_list(rows[::-1])) == words(rows[0]) == ["0", "1", "2", "fib", "is"]
    with pytest.warns(UserWarning, match="alphabet"):
        assert words("ab") == ["a", "b"]
    for wrong in "hello", [1.5], [{"messages": []}]:
        with pytest.raises(TypeError, match="word_tokenizer"):
            words(wrong)


def test_a_word_tokenizer_reads_its_own_rows_whatever_their_white_space():
    spaces = [character for character in map(chr, range(0x3001)) if character.isspace()]
    rows = [{"prompt": "q", "completion": "".join(f"{n}{space}" for n, space in enumerate(spaces))}]
    tokenizer = word_tokenizer(rows)
    assert tokenizer.tokenize(rows[0]["completion"]) == tokens_in(rows[0]["completion"])
