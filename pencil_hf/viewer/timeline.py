"""When each token of a run is erased, and how its calls nest. Indices count through the prompt and the whole trace."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..core.rule import Markers, find_reduction


@dataclass
class Call:
    """The indices of a call's three markers; one that never returns has only the first.

    A tail call is the next sibling of the call that made it, since it outlives that call.
    """

    start: int
    sep: int | None = None
    ret: int | None = None
    parent: Call | None = None


@dataclass
class Timeline:
    """For each token, the index of the `[RETURN]` that erases it, or the run's length; and the calls, in order."""

    erased_at: list[int]
    calls: list[Call]


def timeline(tokens: Sequence[int], markers: Markers) -> Timeline:
    """Applies the rule to a prompt and its trace, and keeps what happened when."""
    erased_at = [len(tokens)] * len(tokens)
    calls: list[Call] = []
    open_calls: list[Call] = []
    context: list[int] = []
    indices: list[int] = []  # runs alongside the context
    for index, token in enumerate(tokens):
        if token == markers.ret and (reduction := find_reduction(context, markers)):
            for erased in [*indices[reduction.call : reduction.sep + 1], index]:
                erased_at[erased] = index
            _close(open_calls, indices[reduction.call], indices[reduction.sep], index)
            reduction.apply(context)
            reduction.apply(indices)
            continue
        if token == markers.call:
            calls.append(Call(index, parent=open_calls[-1] if open_calls else None))
            open_calls.append(calls[-1])
        context.append(token)
        indices.append(index)
    return Timeline(erased_at, calls)


def _close(open_calls: list[Call], start: int, sep: int, ret: int) -> None:
    depth = len(open_calls) - 1
    while open_calls[depth].start != start:
        depth -= 1
    call = open_calls.pop(depth)
    call.sep, call.ret = sep, ret
    if depth < len(open_calls):  # a call opened in the answer takes this one's place
        open_calls[depth].parent = call.parent


def first_departure(trace: Sequence[int], reference: Sequence[int]) -> int | None:
    """How many tokens agree before the two differ or one of them ends; `None` if they are the same."""
    pairs = enumerate(zip(trace, reference, strict=False))
    agreed = next((index for index, (ours, theirs) in pairs if ours != theirs), min(len(trace), len(reference)))
    return None if agreed == len(trace) == len(reference) else agreed
