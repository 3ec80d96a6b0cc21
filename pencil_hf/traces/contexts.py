"""Follows the live contexts of a trace, to find what no model could learn from it."""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from ..core.rule import find_reduction, reduce
from .text import TextEncoder


class Stretch(NamedTuple):
    """The tokens up to and including a `[RETURN]`, each with a hash of the live context from which it is written.

    `context` is that of the last one, and is good only until the next stretch is taken.
    """

    start: int
    tokens: list[int]
    hashes: list[int]
    context: list[int]

    def context_at(self, index: int) -> list[int]:
        return self.context[: len(self.context) - len(self.tokens) + 1 + index]


def stretches(prompt: list[int], trace: list[int], text: TextEncoder) -> Iterator[Stretch]:
    """Takes linear time: each hash follows from the one before it, and only an answer is hashed twice."""
    markers = text.markers
    context = reduce(prompt, markers)
    hashes = _chain(0, context)  # of every prefix of the context
    start = 0
    while start < len(trace):
        try:
            stop = trace.index(markers.ret, start)
        except ValueError:
            stop = len(trace) - 1
        new = _chain(hashes.pop(), trace[start:stop])
        hashes += new
        context += trace[start:stop]
        yield Stretch(start, trace[start : stop + 1], new, context)
        if trace[stop] == markers.ret:
            if not (reduction := find_reduction(context, markers)):
                raise ValueError(f"the [RETURN] at token {len(prompt) + stop:,} has no [CALL] ... [SEP] before it")
            reduction.apply(context)
            if not context:
                raise ValueError(f"the [RETURN] at token {len(prompt) + stop:,} leaves no token to predict from")
            hashes[reduction.call :] = _chain(hashes[reduction.call], context[reduction.call :])
        start = stop + 1


def check_turns(turns: Iterable[tuple[list[int], list[int]]], text: TextEncoder, *, sampled: bool = False) -> None:
    """Raises `ValueError` if a trace is malformed or, unless it was `sampled`, comes to the same context twice."""
    seen: set[int] = set()
    for prompt, trace in turns:
        for stretch in stretches(prompt, trace, text):
            if sampled:
                continue
            if not seen.isdisjoint(stretch.hashes):
                raise ValueError(
                    f"{_describe_loop(prompt, trace[: stretch.start], text)}, so a greedy model would loop for ever. "
                    "Make each answer add something, or pass sampled=True if the data was sampled from a model"
                )
            seen.update(stretch.hashes)


def _describe_loop(prompt: list[int], trace: list[int], text: TextEncoder) -> str:
    """`trace` ends with the `[RETURN]` to blame, or is empty."""
    context = reduce(prompt + trace[:-1], text.markers)
    if not trace or not (reduction := find_reduction(context, text.markers)):
        return "a turn starts from a live context that an earlier turn had"
    call = text.tokenizer.decode(context[reduction.call : reduction.sep][:20])
    answer = text.tokenizer.decode(context[reduction.sep + 1 :][:20])
    return (
        f"the call {call!r} returns {f'{answer!r}' if answer else 'an empty answer'} at token "
        f"{len(prompt) + len(trace) - 1:,}, and a live context recurs"
    )


def _chain(first: int, tokens: list[int]) -> list[int]:
    return list(accumulate(tokens, lambda before, token: hash((before, token)), initial=first))
