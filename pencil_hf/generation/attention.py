"""Attention for a flat pass: every row's new tokens stand in one sequence, and each sees its own row's live keys."""

from functools import partial
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from .cache import PencilCache
from .tape import run_step

NO_WINDOW = 1 << 40

# (slot, start, first, count): tokens first... of the pass stand at positions start... of the cache's row `slot`.
Segment = tuple[int, int, int, int]


def flat_attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    """The function that transformers calls. It hands over to the `FlatAttention` given to the forward pass."""
    return kwargs["pencil_attention"](module.layer_idx, query, key, value, kwargs["scaling"]), None


class FlatAttention:
    """Writes a pass's keys and values to the cache, and attends. `windows` has each layer's sliding window."""

    def __init__(self, cache: PencilCache, windows: list[int | None]) -> None:
        self.cache = cache
        self.windows = [window or NO_WINDOW for window in windows]

    def plan(self, segments: list[Segment]) -> None:
        """Sets out the next pass."""
        self.segments = segments
        self.rows = segments[-1][0] + 1
        self.length = max([start + count for _, start, _, count in segments])

    def __call__(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """`[1, heads, tokens, size]` each, to `[1, tokens, heads, size]`."""
        _, heads, tokens, size = query.shape
        out = query.new_zeros(1, tokens, heads, size)
        reserve = partial(self.cache.layer(layer).reserve, key, value)
        window = self.windows[layer]
        step = partial(self._attend, out, query, key, value, reserve, window, scale)
        run_step(step, out, query, key, value)
        return out

    def _attend(self, out: Any, query: Any, key: Any, value: Any, reserve: Any, window: int, scale: float) -> None:
        keys, values = reserve(self.rows, self.length)
        for slot, start, first, count in self.segments:
            new, end, oldest = slice(first, first + count), start + count, max(start - window + 1, 0)
            keys[slot, :, start:end] = key[0, :, new]
            values[slot, :, start:end] = value[0, :, new]
            out[:, new] = scaled_dot_product_attention(
                query[:, :, new],
                keys[slot : slot + 1, :, oldest:end],
                values[slot : slot + 1, :, oldest:end],
                _visible(count, end - oldest, window),
                scale=scale,
                enable_gqa=True,
            ).transpose(1, 2)


def _visible(queries: int, keys: int, window: int) -> torch.Tensor | None:
    """Which of `keys` each of the last `queries` of them sees."""
    if queries == 1:
        return None
    causal = torch.ones(queries, keys, dtype=torch.bool).tril_(keys - queries)
    return causal.triu_(keys - queries - window + 1) if window < keys else causal
