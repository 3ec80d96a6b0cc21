"""One pass's tokens, end to end, and what an attention kernel needs to know of them."""

from typing import NamedTuple

import numpy as np

from ..core.sequence import Sequence


class Chunk(NamedTuple):
    """A sequence's share of a forward pass: `tokens`, which end with `draft`, from position `start` on."""

    sequence: Sequence
    start: int
    tokens: list[int]
    draft: list[int]
    wanted: int  # how many of the last tokens need logits: none while a long prompt is being read


class Batch(NamedTuple):
    """`chunks` has a row for each sequence: its first token in the pass, their number, the first's position, where its
    blocks start in `blocks`, and how many of its last tokens need logits."""

    tokens: list[int]
    positions: list[int]
    wanted: list[int]  # indices into `tokens`
    chunks: np.ndarray
    blocks: np.ndarray

    @classmethod
    def of(cls, chunks: list[Chunk]) -> Batch:
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        blocks: list[int] = []
        rows = []
        for sequence, start, new, _, count in chunks:
            rows.append((len(tokens), len(new), start, len(blocks), count))
            tokens += new
            positions += range(start, start + len(new))
            wanted += range(len(tokens) - count, len(tokens))
            blocks += sequence.blocks
        return cls(tokens, positions, wanted, np.array(rows, np.int64), np.array(blocks, np.int64))


class Attention(NamedTuple):
    """The shape of one of a model's attention calls."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    window: int | None
    scale: float
