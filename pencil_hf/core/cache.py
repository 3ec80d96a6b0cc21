"""A key-value cache in which every row has its own length."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.cache_utils import Cache, DynamicLayer

LONGEST_STEP = 64
LARGE_BUFFER = 1 << 23  # bytes


def round_up(count: int, least_step: int = 16) -> int:
    """To one of a few sizes, since oneDNN builds a kernel for each new shape. A rounded count stays as it is."""
    step = min(max(1 << count.bit_length() >> 4, least_step), LONGEST_STEP)
    return -(-count // step) * step


def _zeros(like: torch.Tensor, *shape: int) -> torch.Tensor:
    size = prod(shape) * like.itemsize
    if not like.is_cpu or size < LARGE_BUFFER:
        return like.new_zeros(shape)
    # NumPy's zeros cost nothing until they are written, and come in large pages. They need aligning to a cache line.
    memory = torch.from_numpy(np.zeros(size + 64, dtype=np.uint8))
    return memory[-memory.data_ptr() % 64 :][:size].view(like.dtype).view(shape)


class Size(NamedTuple):
    rows: int
    length: int


class PencilLayer(DynamicLayer):
    """One layer's buffers. New keys and values go after each row's own length, so erasing moves no memory."""

    def __init__(self, rows: slice, lengths: list[int], expected: Size) -> None:
        super().__init__()
        self.rows = rows
        self.lengths = lengths
        self.expected = expected
        self.buffers: list[torch.Tensor] = []  # keys and values, each [rows, heads, capacity, size]
        self._rows_held = self._rows_used = self._capacity = 0

    def reserve(
        self, keys: torch.Tensor, values: torch.Tensor, rows: int, length: int, transpose_keys: bool = False
    ) -> list[torch.Tensor]:
        """The buffers, made anew if need be to hold `length` such keys and values in each of `rows` rows."""
        if rows > self._rows_held or length > self._capacity or keys.dtype != self.buffers[0].dtype:
            held, capacity = max(rows, self._rows_held, self.expected.rows), self._capacity
            if length > capacity:
                capacity = round_up(self.expected.length if length <= self.expected.length else length * 3 // 2)
            # Zeros, because masked places are still multiplied by their zero weight.
            larger = [_zeros(new, held, new.shape[1], capacity, new.shape[-1]) for new in (keys, values)]
            if transpose_keys:  # in memory only: the shape stays
                larger[0] = larger[0].view(held, keys.shape[1], keys.shape[-1], capacity).mT
            for buffer, old in zip(larger, self.buffers, strict=False):
                buffer[: self._rows_used, :, : self._capacity] = old[: self._rows_used]
            self.buffers, self._rows_held, self._capacity = larger, held, capacity
        self._rows_used = max(rows, self._rows_used)
        return self.buffers

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        batch, _, width, _ = key_states.shape
        self.dtype, self.device, self.is_initialized = key_states.dtype, key_states.device, True
        starts = self.lengths or [0] * batch
        self.rows = slice(self.rows.start, self.rows.start + batch)
        self.lengths = [start + width for start in starts]
        length = max(self.lengths)
        buffers = self.reserve(key_states, value_states, self.rows.stop, length)
        self.keys, self.values = (buffer[self.rows, :, :length] for buffer in buffers)

        if min(starts) == max(starts):
            self.keys[:, :, starts[0] :] = key_states
            self.values[:, :, starts[0] :] = value_states
        else:
            places = (torch.tensor(starts)[:, None] + torch.arange(width)).to(self.device)[:, None, :, None]
            self.keys.scatter_(2, places.expand_as(key_states), key_states)
            self.values.scatter_(2, places.expand_as(value_states), value_states)
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return max(self.lengths, default=0)

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError("crop() takes minus the number of tokens to remove. To give lengths, use keep().")
        self.lengths = [max(length + tokens_to_remove, 0) for length in self.lengths]

    def reset(self) -> None:
        self.lengths = []

    def _refuse_reordering(self, *args: Any) -> None:
        raise NotImplementedError("PencilCache does not reorder or repeat rows, as beam search would need.")

    reorder_cache = batch_repeat_interleave = batch_select_indices = _refuse_reordering


class PencilCache(Cache):
    """A cache whose rows are cut back independently, at no cost.

    Layers may differ in head count and in key and value size. Sliding-window layers keep every live token, since a
    reduction brings older ones back into the window. While the rows are equally long it works as a `DynamicCache`
    does. Once they differ, the caller passes `position_ids` and a 4D mask, as `generate` does.

    Example:

    ```python
    cache = PencilCache()
    model(torch.tensor([C + [CALL] + T + [SEP] + A]), past_key_values=cache)
    cache.keep([len(C)])
    logits = model(torch.tensor([A]), past_key_values=cache).logits  # as if the model had only read C + A
    ```
    """

    def __init__(self) -> None:
        super().__init__(layers=[])
        self._rows = slice(0, None)
        self._lengths: list[int] = []
        self.expected = Size(0, 0)  # Fresh memory is slow, so a caller may say what to allocate at first.

    def keep(self, lengths: Sequence[int], first_row: int = 0) -> None:
        """Cuts rows `first_row`, `first_row + 1`, ... back to `lengths`. The next forward pass continues those rows."""
        self._rows, self._lengths = slice(first_row, None), list(lengths)
        for layer in self.layers:
            layer.rows, layer.lengths = self._rows, self._lengths

    def move(self, source: int, target: int) -> None:
        """Copies row `source` over row `target`."""
        for layer in self.layers:
            for buffer in layer.buffers:
                buffer[target] = buffer[source]

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self.layer(layer_idx).update(key_states, value_states)

    def layer(self, index: int) -> PencilLayer:
        """Layers are made on first use."""
        while len(self.layers) <= index:
            self.layers.append(PencilLayer(self._rows, self._lengths, self.expected))
        return self.layers[index]
