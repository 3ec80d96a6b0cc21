"""Where the tokens of a flat pass go in the cache, and what they read there. It is worked out once for all layers."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .cache import LONGEST_STEP, round_up
from .masks import causal_mask

SEGMENT_TOKENS = 64  # Long reads are cut up, so that they skip most of the keys ahead of them.
LONGEST_SEGMENT = SEGMENT_TOKENS + 2 * LONGEST_STEP  # with the tokens that round a pass up
MOST_VIEWS = 2048  # Slicing takes time, so this many views of a buffer are kept.

# A part of the cache: its first row, how many rows, its first position and the one past its last.
Area = tuple[int, int, int, int]


class Segment(NamedTuple):
    """The next `tokens` tokens of a pass stand at positions `start`... of the cache's row `slot`."""

    slot: int
    start: int
    tokens: int


class Read(NamedTuple):
    """One attention call. Every query sees the keys before those of `last_scores`, to which `mask` is added."""

    area: Area
    scores: Tensor  # [rows * key heads, queries, keys], in memory that all reads share
    last_scores: Tensor
    mask: Tensor


class ReadPlan:
    """`start` sets out a pass. What does not depend on the pass is kept for the next."""

    def __init__(self) -> None:
        self.bands: dict[int | None, Tensor] = {}
        self.memory = torch.empty(0)
        self.scores: dict[tuple[int, int, int], Tensor] = {}  # views of `memory`, by shape

    def start(self, segments: list[Segment]) -> None:
        self.segments = segments
        self.rows, self.length = segments[-1].slot + 1, max([start + tokens for _, start, tokens in segments])
        self.places = _places(segments) if len(segments) > 1 else ()
        self.by_window: dict[int | None, tuple[list[Read], list[int]]] = {}

    def write(self, buffer: Tensor, new: Tensor) -> None:
        """Puts `[1, heads, tokens, size]` in its places in `[rows, heads, positions, size]`."""
        if self.places:
            buffer.transpose(1, 2).index_put_(self.places, new[0].transpose(0, 1))
        else:
            slot, start, tokens = self.segments[0]
            buffer[slot, :, start : start + tokens] = new

    def reads(self, window: int | None, key_heads: int, group: int, dtype: torch.dtype) -> tuple[list[Read], list[int]]:
        """The reads of a layer with a sliding `window`, and how many queries of a key head each takes."""
        if dtype != self.memory.dtype:
            self.memory, self.scores, self.bands, self.by_window = torch.empty(0, dtype=dtype), {}, {}, {}
        if window not in self.by_window:
            runs = _runs(self.segments)
            reads = [self._read(run, window, key_heads, group, dtype) for run in runs]
            self.by_window[window] = reads, [len(run) * run[0].tokens * group for run in runs]
        return self.by_window[window]

    def _read(self, run: list[Segment], window: int | None, key_heads: int, group: int, dtype: torch.dtype) -> Read:
        slot, first, tokens = run[0]
        last = first
        if len(run) > 1:
            starts = [segment.start for segment in run]
            first, last = min(starts), max(starts)
        # The read covers positions `oldest` to `stop`, and those from `masked` on are hidden from some query.
        stop = round_up(last + tokens)
        if window and stop > window:
            masked = oldest = max(first - window + 1, 0) // LONGEST_STEP * LONGEST_STEP
        else:
            window, masked, oldest = None, first, 0

        if first != last:
            positions = torch.tensor(starts).repeat_interleave(key_heads)[:, None]
            mask = causal_mask(positions, torch.arange(masked, stop), window, dtype)
        else:
            shift = _reach(window) - first
            mask = self._band(window, group, dtype)[: tokens * group, shift + masked : shift + stop]
        scores = self._scores((len(run) * key_heads, tokens * group, stop - oldest), dtype)
        return Read((slot, len(run), oldest, stop), scores, scores.narrow(2, masked - oldest, stop - masked), mask)

    def _band(self, window: int | None, group: int, dtype: torch.dtype) -> Tensor:
        """The mask of a segment that starts at `_reach(window)`. That of any other is a slice of it."""
        if window not in self.bands:
            positions = torch.arange(_reach(window) + LONGEST_SEGMENT + LONGEST_STEP)
            band = causal_mask(positions[_reach(window) : -LONGEST_STEP], positions, window, dtype)
            self.bands[window] = band.repeat_interleave(group, dim=0)
        return self.bands[window]

    def _scores(self, shape: tuple[int, int, int], dtype: torch.dtype) -> Tensor:
        if shape not in self.scores:
            size = shape[0] * shape[1] * shape[2]
            if size > len(self.memory):
                self.memory, self.scores = torch.empty(2 * size, dtype=dtype), {}
            elif len(self.scores) >= MOST_VIEWS:
                self.scores = {}
            self.scores[shape] = self.memory[:size].view(shape)
        return self.scores[shape]


def _reach(window: int | None) -> int:
    """How far before a segment its mask can begin."""
    return window + LONGEST_STEP if window else 0


def _runs(segments: list[Segment]) -> list[list[Segment]]:
    """Neighbouring rows share a call if they have one token each, or the same positions."""
    runs = [[segments[0]]]
    for before, segment in pairwise(segments):
        is_alike = before.tokens == segment.tokens and (segment.tokens == 1 or before.start == segment.start)
        if is_alike and before.slot + 1 == segment.slot:
            runs[-1].append(segment)
        else:
            runs.append([segment])
    return runs


def _places(segments: list[Segment]) -> tuple[Tensor, ...]:
    """The cache's row and position for each token."""
    slots: list[int] = []
    positions: list[int] = []
    for slot, start, tokens in segments:
        slots += [slot] * tokens
        positions += range(start, start + tokens)
    return torch.from_numpy(np.array([slots, positions], dtype=np.int64)).unbind()
