"""A runner without padding: all new tokens stand in one row, and a kernel attends over each sequence's own blocks."""

from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.architecture import layer_masks
from ..core.kv_cache import KVCache
from ..core.runner import ModelRunner
from ..core.sequence import Chunk
from .batch import Attention, Batch
from .lazy_mask import LazyMask

# From a call's number and shape, and queries, keys and values `[tokens, heads, size]`, to the result in that shape.
Attend = Callable[[int, Attention, Tensor, Tensor, Tensor], Tensor]


class Unsupported(Exception):
    """The model does something that a quick path cannot repeat exactly, so a plainer one runs it."""


class PackedRunner(ModelRunner):
    """Calls the model's own `forward`, so hooks, adapters and quantised layers all work.

    That takes a model whose tokens meet only in SDPA. If the first pass shows otherwise, it runs as the plain one does.
    """

    def __init__(self, model: Any, cache: KVCache) -> None:
        super().__init__(model, cache)
        self.is_packed: bool | None = None
        self.key_heads = KeyHeads(model.config)

    def attention(self, batch: Batch) -> Attend:
        """The kernel for one pass. It writes the new keys and values to the cache, and attends."""
        raise NotImplementedError

    def run(self, chunks: list[Chunk]) -> Tensor:
        if self.is_packed is False:
            return super().run(chunks)
        batch = Batch.of(chunks)
        try:
            logits = self.run_batch(batch)
        except Unsupported as cause:
            if self.is_packed:
                raise RuntimeError(f"The model changed under a running engine: {cause}. Make a new engine.") from None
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
                return_dict=True,
                **keep,
            ).logits[0]
        if not next(fields["calls"]):
            raise Unsupported("it does not attend")
        return logits if keep or wanted is None else logits[wanted]


class KeyHeads:
    """With a mask, transformers repeats each key head for its group of query heads. One of each is enough."""

    def __init__(self, config: Any) -> None:
        self.stated = getattr(config.get_text_config(decoder=True), "num_key_value_heads", None)
        self.counts: dict[int, int] = {}

    def distinct(self, layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """Some models group their heads in other ways, so a layer's first keys and values are looked at."""
        heads = key.shape[1]
        if layer not in self.counts:
            group = heads // self.stated if isinstance(self.stated, int) and heads % self.stated == 0 else 1
            repeats = all(torch.equal(each[:, ::group].repeat_interleave(group, 1), each) for each in (key, value))
            self.counts[layer] = heads // group if repeats else heads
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
