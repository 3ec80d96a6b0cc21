"""Attention for a flat pass: every row's new tokens stand in one sequence, and each sees its own row's live keys."""

import struct
from array import array
from typing import Any, NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

from .cache import PencilCache
from .kernel import load_kernel

NO_WINDOW = 1 << 40


class Segment(NamedTuple):
    """Tokens `first : first + size` of the pass stand at positions `start...` of the cache's row `slot`."""

    slot: int
    start: int
    first: int
    size: int


def flat_attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **kwargs: Any
) -> tuple[torch.Tensor, None]:
    """The function that transformers calls. It hands over to the `FlatAttention` given to the forward pass."""
    return kwargs["pencil_attention"](module.layer_idx, query, key, value, kwargs["scaling"]), None


class FlatAttention:
    """Writes one pass's keys and values to the cache, and attends. `windows` has each layer's sliding window."""

    def __init__(self, cache: PencilCache, windows: list[int | None], segments: list[Segment]) -> None:
        self.cache, self.windows, self.segments = cache, windows, segments
        self.rows = segments[-1].slot + 1
        self.length = max(start + count for _, start, _, count in segments)
        self.table = array("q", [number for segment in segments for number in segment])
        self.out: torch.Tensor | None = None

    def __call__(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """`[1, heads, tokens, size]` each, to `[1, tokens, heads, size]`."""
        _, heads, tokens, size = query.shape
        keys, values = self.cache.layer(layer).reserve(key, value, self.rows, self.length)
        if self.out is None:
            # Each layer has used its output before the next one writes. Padding tokens stay zero.
            self.out = query.new_zeros(1, tokens, heads, size)
        window = self.windows[layer] or NO_WINDOW
        if query.dtype == key.dtype == value.dtype and (kernel := load_kernel(query.dtype, size)):
            call = struct.pack(
                "19q",
                *_address(query),
                *_address(key),
                *_address(value),
                *(self.out.data_ptr(), keys.data_ptr(), values.data_ptr(), self.table.buffer_info()[0]),
                *(len(self.segments), heads, *keys.shape[1:3], window, torch.get_num_threads()),
            )
            kernel(call, scale)
            return self.out

        for slot, start, first, count in self.segments:
            new, end, oldest = slice(first, first + count), start + count, max(start - window + 1, 0)
            keys[slot, :, start:end] = key[0, :, new]
            values[slot, :, start:end] = value[0, :, new]
            self.out[:, new] = scaled_dot_product_attention(
                query[:, :, new],
                keys[slot : slot + 1, :, oldest:end],
                values[slot : slot + 1, :, oldest:end],
                _visible(count, end - oldest, window),
                scale=scale,
                enable_gqa=True,
            ).transpose(1, 2)
        return self.out


def _address(states: torch.Tensor) -> tuple[int, int, int]:
    _, head, token, last = states.stride()
    if last != 1:
        raise NotImplementedError("The attention kernel needs each head's numbers next to each other.")
    return states.data_ptr(), head, token


def _visible(queries: int, keys: int, window: int) -> torch.Tensor | None:
    """Which of `keys` each of the last `queries` of them sees."""
    if queries == 1:
        return None
    causal = torch.ones(queries, keys, dtype=torch.bool).tril_(keys - queries)
    return causal.triu_(keys - queries - window + 1) if window < keys else causal
