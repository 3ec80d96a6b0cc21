"""Lays unreduced sequences out so that one forward pass reads every context that occurs in them.

The contexts of a run form a tree, so one row can hold them all: each token stands once, each returned answer once
more, and token `i` sees token `j` when `j <= i < erased_at[j]`. `Q [CALL] t [SEP] a [RETURN] b` becomes:

    tokens     Q  [CALL]  t  [SEP]  a  a  b
    positions  0  1       2  3      4  1  2
    erased_at  7  5       5  5      5  7  7
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from .rule import Markers, follow


class Span(NamedTuple):
    """One sequence of a batch: its tokens, their flat indices in the batch, and the position of the first."""

    tokens: list[int]
    places: np.ndarray
    first_position: int = 0


class PackedRow(NamedTuple):
    """The first three arrays have an entry for each token of the row, the last two for each token of the input."""

    sources: np.ndarray  # where the token stands in the input
    positions: np.ndarray
    erased_at: np.ndarray
    places: np.ndarray  # the token's own place in the input
    states: np.ndarray  # the token of the row whose state predicts what follows it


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
        if not live and stop + 1 < len(span.tokens):
            raise ValueError(f"The [RETURN] at token {stop:,} leaves no token to predict from.")
        states.append(live[-1] if live else len(sources) - 1)
    read(len(span.tokens))

    erased_at = np.full(len(sources), len(sources))
    erased_at[erased] = times
    return PackedRow(
        span.places[sources], np.array(positions) + span.first_position, erased_at, span.places, np.array(states)
    )


def concatenate(rows: list[PackedRow]) -> PackedRow:
    """One row in which each of `rows` sees none of the others."""
    starts = np.cumsum([0, *(len(row.sources) for row in rows[:-1])])
    moved = (
        row._replace(erased_at=row.erased_at + start, states=row.states + start)
        for row, start in zip(rows, starts, strict=True)
    )
    return PackedRow(*map(np.concatenate, zip(*moved, strict=True)))


def unpack(row: PackedRow) -> Iterable[PackedRow]:
    """One ordinary row for each reduced sequence, for a model that cannot read a packed one."""
    start = 0
    for stop in np.unique(row.erased_at):
        live = np.flatnonzero(row.erased_at[:stop] >= stop)
        new = (start <= row.states) & (row.states < stop)
        erased_at, states = np.full(len(live), len(live)), np.searchsorted(live, row.states[new])
        yield PackedRow(row.sources[live], row.positions[live], erased_at, row.places[new], states)
        start = stop
