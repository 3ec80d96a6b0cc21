"""A runner without padding: all new tokens stand in one row, and a kernel attends over each sequence's own blocks."""

import logging
from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .batch import Attention, Batch, Chunk
from .kv_cache import KVCache
from .lazy_mask import LazyMask
from .masks import layer_masks
from .padded import PaddedRunner

logger = logging.getLogger(__name__)

# From a call's number and shape, and queries, keys and values `[tokens, heads, size]`, to the result in that shape.
Attend = Callable[[int, Attention, Tensor, Tensor, Tensor], Tensor]


class Unsupported(Exception):
    """The model does something that a quick path cannot repeat exactly, so a plainer one runs it."""


class PackedRunner(PaddedRunner):
    """Calls the model's own `forward`, so hooks, adapters and quantised layers all work.

    That takes a model whose tokens meet only in SDPA. If the first pass shows otherwise, the batches are padded.
    """

    def __init__(self, model: Any, cache: KVCache) -> None:
        super().__init__(model, cache)
        self.is_packed: bool | None = None
        self.key_heads = KeyHeads(model)

    def attention(self, batch: Batch) -> Attend:
        """The kernel for one pass. It writes the new keys and values to the cache, and attends."""
        raise NotImplementedError

    def run(self, chunks: list[Chunk]) -> Tensor:
        if self.is_packed is False:
            return super().run(chunks)
        batch = Batch.of(chunks)
        try:
            logits = self.run_batch(batch)
        except Exception as cause:  # also a compiler's, or a kernel's that does not build
            if self.is_packed:
                raise
            logger.info("The model runs on padded batches: %s.", cause)
            self.is_packed = False
            self.cache.pools.clear()
            return super().run(chunks)
        self.is_packed = True
        return logits

    def run_batch(self, batch: Batch) -> Tensor:
        numbers = torch.from_numpy(np.array(batch.tokens + batch.positions + batch.wanted, np.int64)).to(self.device)
        ids, positions, wanted = numbers.split([len(batch.tokens), len(batch.tokens), len(batch.wanted)])
        return self.forward(ids, positions, wanted, self.attention(batch))

    def forward(self, ids: Tensor, positions: Tensor, wanted: Tensor | None, attend: Attend) -> Tensor:
        """The logits of the `wanted` tokens, or of all."""
        fields: dict[str, Any] = {"kernel": attend, "calls": count(), "key_heads": self.key_heads}
        mask = layer_masks(
            self.windows, lambda window: PagedMask.over(len(ids), self.dtype, self.device, window=window, **fields)
        )
        keep = {"logits_to_keep": wanted} if wanted is not None and "logits_to_keep" in self.parameters else {}
        with self.evaluating():
            logits = self.model(
                input_ids=ids[None],
                position_ids=positions[None],
                attention_mask=mask,
                use_cache=False,
                **self.settings | keep,
            ).logits[0]
        if not next(fields["calls"]):
            raise Unsupported("it does not attend")
        return logits if keep or wanted is None else logits[wanted]


class KeyHeads:
    """With a mask, transformers repeats each key head for its group of query heads. One of each is enough."""

    def __init__(self, model: Any) -> None:
        groups = {vars(module).get("num_key_value_groups") for module in model.modules()}
        self.groups = sorted({1, *(group for group in groups if isinstance(group, int) and group)}, reverse=True)
        self.counts: dict[int, int] = {}

    def distinct(self, layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """Some models group their heads in other ways, so a layer's first keys and values are looked at."""
        heads = key.shape[1]
        if layer not in self.counts:
            both = torch.cat([key, value], -1)
            repeats = (size for size in self.groups if torch.equal(both[:, ::size].repeat_interleave(size, 1), both))
            self.counts[layer] = heads // next(repeats, 1)
        return [each[:, :: heads // self.counts[layer]] for each in (key, value)]


class PagedMask(LazyMask):
    """Each token sees the earlier ones of its own sequence, in the cache or in the pass."""

    kernel: Attend
    calls: Any
    key_heads: KeyHeads
    window: int | None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
        tokens, given = self.shape[-1], query.shape
        if tokens == 1:  # transformers then stacks the query heads of a group as if they were tokens.
            query = query.reshape(len(query), -1, 1, given[-1])
        if dropout or query.ndim != 4 or any(part.shape[::2] != (1, tokens) for part in (query, key, value)):
            raise Unsupported("it attends to more than its tokens")
        query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
        if key.shape[1] != value.shape[1] or query.shape[1] % key.shape[1]:
            raise Unsupported("its heads do not form groups")
        key, value = self.key_heads.distinct(layer := next(self.calls), key, value)
        shape = Attention(query.shape[1], key.shape[1], key.shape[2], value.shape[2], self.window, scale)
        return self.kernel(layer, shape, query, key, value).transpose(0, 1).view(*given[:-1], -1)

    def dense(self) -> Tensor:
        raise Unsupported("it uses its mask outside SDPA")
