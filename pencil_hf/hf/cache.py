"""A cache for a decoding loop of your own."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import Cache, DynamicLayer


class RaggedLayer(DynamicLayer):
    """New keys and values go after each row's own length."""

    def __init__(self) -> None:
        super().__init__()
        self.lengths: list[int] = []

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
            self.keys, self.values = key_states[:, :, :0], value_states[:, :, :0]
        rows, _, width, _ = key_states.shape
        starts = self.lengths or [0] * rows
        self.lengths = [start + width for start in starts]
        places = (torch.tensor(starts)[:, None] + torch.arange(width)).to(key_states.device)[:, None, :, None]
        self.keys, self.values = (
            pad(old, (0, 0, 0, max(self.lengths) - old.shape[2])).scatter(2, places.expand_as(new), new)
            for old, new in ((self.keys, key_states), (self.values, value_states))
        )
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return max(self.lengths, default=0)

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError("crop() takes minus the number of tokens to remove. To give lengths, use keep().")
        self.lengths = [max(length + tokens_to_remove, 0) for length in self.lengths]

    def reset(self) -> None:
        self.lengths, self.is_initialized = [], False

    def _refuse_reordering(self, *args: Any) -> None:
        raise NotImplementedError("PencilCache does not reorder or repeat rows, as beam search would need.")

    reorder_cache = batch_repeat_interleave = batch_select_indices = _refuse_reordering


class PencilCache(Cache):
    """A cache whose rows are cut back independently.

    Sliding-window layers keep every live token, since a reduction brings older ones back into the window. While the
    rows are equally long it works as a `DynamicCache` does. Once they differ, pass `position_ids` and a 4D mask.

    Example:

    ```python
    cache = PencilCache()
    model(torch.tensor([C + [CALL] + T + [SEP] + A]), past_key_values=cache)
    cache.keep([len(C)])
    logits = model(torch.tensor([A]), past_key_values=cache).logits  # as if the model had only read C + A
    ```
    """

    def __init__(self) -> None:
        super().__init__(layer_class_to_replicate=RaggedLayer)

    def keep(self, lengths: Sequence[int]) -> None:
        """Cuts the rows back to `lengths`. The next forward pass continues from there."""
        for layer in self.layers:
            layer.lengths = list(lengths)
