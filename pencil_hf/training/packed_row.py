"""Lays unreduced sequences out so that one forward pass reads every context that occurs in them.

The contexts of a run form a tree, so one row can hold them all: each token stands once, each returned answer once
more, and token `i` sees token `j` when `j <= i < erased_at[j]`. `Q [CALL] t [SEP] a [RETURN] b` becomes:

    tokens     Q  [CALL]  t  [SEP]  a  a  b
    positions  0  1       2  3      4  1  2
    erased_at  7  5       5  5      5  7  7
"""

from typing import NamedTuple

import numpy as np

from ..core.forward import Row, Span
from ..core.rule import Markers, follow


class PackedRow(NamedTuple):
    row: Row
    erased_at: np.ndarray


def pack(span: Span, markers: Markers) -> PackedRow:
    """A matched `[RETURN]` is not laid out. What follows it is predicted from the last token that it leaves."""
    sources: list[int] = []
    positions: list[int] = []
    states: list[int] = []
    live: list[int] = []  # where each token of the context stands in the row
    erased: list[int] = []
    times: list[int] = []

    def lay_out(indices: list[int] | range) -> None:
        positions.extend(range(len(live), len(live) + len(indices)))
        live.extend(range(len(sources), len(sources) + len(indices)))
        sources.extend(indices)

    def read(stop: int) -> None:
        start = len(states)
        states.extend(range(len(sources), len(sources) + stop - start))
        lay_out(range(start, stop))

    for stop, reduction in follow([], span.tokens, markers):
        read(stop)
        answer = [sources[index] for index in live[reduction.sep + 1 :]]
        erased += live[reduction.call :]
        times += [len(sources)] * (len(live) - reduction.call)
        del live[reduction.call :]
        lay_out(answer)
        states.append(live[-1] if live else len(sources) - 1)
    read(len(span.tokens))

    erased_at = np.full(len(sources), len(sources))
    erased_at[erased] = times
    row = Row(span.places[sources], np.array(positions) + span.first_position, span.places, np.array(states))
    return PackedRow(row, erased_at)


def concatenate(packed: list[PackedRow]) -> PackedRow:
    """One row in which each of `packed` sees none of the others."""
    starts = np.cumsum([0, *(len(erased_at) for _, erased_at in packed[:-1])])
    moved = (
        (*row._replace(states=row.states + start), erased_at + start)
        for (row, erased_at), start in zip(packed, starts, strict=True)
    )
    *fields, erased_at = map(np.concatenate, zip(*moved, strict=True))
    return PackedRow(Row(*fields), erased_at)
