"""Attention for a flat pass: every row's new tokens stand in one sequence, and each sees its own row's live keys."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from .cache import LONGEST_STEP, PencilCache, round_up
from .masks import causal_mask
from .tape import single_step
from .twin import suits_onednn

SEGMENT_TOKENS = 64  # Long reads are cut up, so that they skip most of the keys ahead of them.
LARGEST_ROUNDED_SCORE = 32  # Below it, bfloat16 is off by at most 1/8.


class Segment(NamedTuple):
    """The next `tokens` tokens of a pass stand at positions `start`... of the cache's row `slot`."""

    slot: int
    start: int
    tokens: int


class Read(NamedTuple):
    """One attention call: the cache's rows and positions, and an additive mask over those."""

    slots: slice
    positions: slice
    mask: torch.Tensor


def flat_attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    """The function that transformers calls: `[1, heads, tokens, size]` each, to `[1, tokens, heads, size]`."""
    # Query heads that share a key head become more queries of that one head, so its keys are read once.
    query = query.unflatten(1, (key.shape[1], -1)).transpose(2, 3)  # [1, key heads, tokens, group, size]
    key, value = key[0].transpose(0, 1), value[0].transpose(0, 1)  # [tokens, key heads, size]
    attended = kwargs["pencil_attention"](module.layer_idx, query.flatten(2, 3), key, value, kwargs["scaling"])
    return attended.view(query.shape).transpose(1, 2).flatten(2, 3), None


class FlatAttention:
    """Writes a pass's keys and values to the cache, and attends. `windows` has each layer's sliding window."""

    def __init__(self, cache: PencilCache, windows: list[int | None]) -> None:
        self.cache, self.windows = cache, windows
        self.by_products: dict[int, bool] = {}  # for each layer
        # For each window, the mask of a segment that starts at `reach`. That of any other is a slice of it.
        self.bands: dict[int | None, torch.Tensor] = {}
        self.reach = 0

    def plan(self, segments: list[Segment]) -> None:
        """Sets out the next pass."""
        slots: list[int] = []
        positions: list[int] = []
        for slot, start, tokens in segments:
            slots += [slot] * tokens
            positions += range(start, start + tokens)
        self.places = torch.from_numpy(np.array([slots, positions], dtype=np.int64)).unbind()
        self.rows, self.length = slots[-1] + 1, max(positions) + 1
        self.runs = _runs(segments)
        self.reads: dict[int | None, list[Read]] = {}
        if self.length > self.reach:
            self.reach, self.bands = self.length * 5 // 4 + 256, {}

    @single_step
    def __call__(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """`query` and the result are `[1, key heads, tokens * group, size]`."""
        window, group = self.windows[layer], query.shape[2] // len(key)
        if layer not in self.by_products:
            self.by_products[layer] = _suits_products(query, key, scale)
        if window not in self.reads:
            self.reads[window] = [self._read(run, window, group, query.dtype) for run in self.runs]

        by_products = self.by_products[layer]
        keys, values = self.cache.layer(layer).reserve(key, value, self.rows, self.length, transpose_keys=by_products)
        keys.transpose(1, 2).index_put_(self.places, key)
        values.transpose(1, 2).index_put_(self.places, value)

        attend = _attend_by_products if by_products else scaled_dot_product_attention
        pieces = query.split_with_sizes([len(run) * run[0].tokens * group for run in self.runs], dim=2)
        results = []
        for piece, (slots, positions, mask) in zip(pieces, self.reads[window], strict=True):
            live = keys[slots, :, positions], values[slots, :, positions]
            if slots.stop - slots.start == 1:
                results.append(attend(piece, *live, mask, scale=scale))
            else:
                by_row = piece[0].unflatten(1, (-1, group)).transpose(0, 1)  # [rows, key heads, group, size]
                results.append(attend(by_row, *live, mask, scale=scale).transpose(0, 1).flatten(1, 2)[None])
        return torch.cat(results, dim=2) if len(results) > 1 else results[0]

    def _read(self, run: list[Segment], window: int | None, group: int, dtype: torch.dtype) -> Read:
        starts, tokens = [segment.start for segment in run], run[0].tokens
        oldest = max(min(starts) - window + 1, 0) // LONGEST_STEP * LONGEST_STEP if window else 0
        stop = round_up(max(starts) + tokens)
        if len(run) > 1:
            mask = causal_mask(torch.tensor(starts)[:, None, None], torch.arange(oldest, stop), window, dtype)
        else:
            shift = self.reach - starts[0]
            mask = self._band(window, group, dtype)[: tokens * group, shift + oldest : shift + stop]
        return Read(slice(run[0].slot, run[-1].slot + 1), slice(oldest, stop), mask)

    def _band(self, window: int | None, group: int, dtype: torch.dtype) -> torch.Tensor:
        if window not in self.bands:
            # A segment may be rounded up by a step, and its keys by another.
            positions = torch.arange(self.reach + SEGMENT_TOKENS + 2 * LONGEST_STEP)
            band = causal_mask(positions[self.reach : -LONGEST_STEP], positions, window, dtype)
            self.bands[window] = band.repeat_interleave(group, dim=0)
        return self.bands[window]


def _runs(segments: list[Segment]) -> list[list[Segment]]:
    """Neighbouring rows with one token each share a call. Any other segment has its own."""
    runs = [[segments[0]]]
    for before, segment in pairwise(segments):
        if before.tokens == segment.tokens == 1 and before.slot + 1 == segment.slot:
            runs[-1].append(segment)
        else:
            runs.append([segment])
    return runs


def _suits_products(query: torch.Tensor, key: torch.Tensor, scale: float) -> bool:
    """Judged on a layer's first tokens. In some models scores lie close together in the thousands, and need SDPA."""
    if query.dtype != torch.bfloat16 or not suits_onednn(query.dtype):
        return False
    scores = query[:, :, :SEGMENT_TOKENS] @ key[:SEGMENT_TOKENS].permute(1, 2, 0)
    return float(scores.abs().max()) * scale < LARGEST_ROUNDED_SCORE


def _attend_by_products(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: torch.Tensor, scale: float
) -> torch.Tensor:
    """As transformers' eager attention does. In bfloat16, on transposed keys, it takes half the time of SDPA."""
    return torch.add(mask, query @ keys.mT, alpha=scale).softmax(-1) @ values
