"""Padded batches over the paged cache, through the model's own `forward`, on any device."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from ..core.runner import ModelRunner
from ..core.sequence import Sequence
from .architecture import attention_windows
from .batch import Chunk
from .kv_cache import BLOCK_SIZE, KVCache
from .masks import (
    additive_mask,
    layer_masks,
    mask_reading_attention,
    reads_4d_masks,
    using_attention,
)


class PaddedRunner(ModelRunner):
    """Reads each sequence's new tokens after its cached ones, and gives logits.

    A reduction and a rejected draft both just lower a sequence's cached length, so a runner need not know of either.
    """

    max_batch_tokens = 2048
    max_prefill_tokens = 1024  # of one sequence in one pass
    max_num_seqs = sys.maxsize
    speculates = True

    def __init__(self, model: Any, cache: KVCache) -> None:
        super().__init__(model)
        self.cache, self.windows, self.dtype = cache, attention_windows(model.config), model.dtype

    def run(self, chunks: list[Chunk]) -> Tensor:
        """The wanted logits of all the chunks, in order: `[sum(wanted), vocabulary]`."""
        logits: dict[Sequence, Tensor] = {}
        with self.evaluating():
            for batch in _similar(chunks):
                logits.update(zip((chunk.sequence for chunk in batch), self._run_padded(batch), strict=True))
        return torch.cat([logits[chunk.sequence] for chunk in chunks])

    def fork(self, source: Sequence, target: Sequence) -> None:
        """Gives `target` the keys and values of the tokens that it counts as cached, from `source`."""
        count = -(-target.cached // BLOCK_SIZE)
        for index, pools in self.cache.pools.items():
            for pool in self.cache.layer(index, [pool.shape[1:] for pool in pools], pools[0]):
                pool[target.blocks[:count]] = pool[source.blocks[:count]]

    def release(self, sequence: Sequence) -> None:
        self.cache.resize(sequence, 0)

    def prepare(self, changes: ExitStack) -> None:
        super().prepare(changes)
        if not reads_4d_masks(self.model.config):
            changes.enter_context(using_attention(self.model.config, mask_reading_attention(self.model)))

    def _run_padded(self, chunks: list[Chunk]) -> list[Tensor]:
        width = max(len(chunk.tokens) for chunk in chunks)
        blocks = max(-(-(chunk.start + len(chunk.tokens)) // BLOCK_SIZE) for chunk in chunks)
        tokens, positions, table, real, slots = columns = [], [], [], [], []  # type: ignore[var-annotated]
        for sequence, start, new, _, _ in chunks:
            # Rows are padded on the left by repeating their first token, and the copies are not stored.
            padding, places = width - len(new), range(start, start + len(new))
            tokens += new[:1] * padding + new
            positions += [start] * padding + [*places]
            table += (sequence.blocks + sequence.blocks[:1] * blocks)[:blocks]
            real += range(len(tokens) - len(new), len(tokens))
            slots += [sequence.blocks[place // BLOCK_SIZE] * BLOCK_SIZE + place % BLOCK_SIZE for place in places]
        numbers = torch.from_numpy(np.array(sum(columns, []), np.int64)).to(self.device)
        input_ids, position_ids, *addresses = numbers.split_with_sizes(list(map(len, columns)))
        input_ids, position_ids = input_ids.view(-1, width), position_ids.view(-1, width)

        distances = position_ids[:, None, :, None] - torch.arange(blocks * BLOCK_SIZE, device=self.device)
        mask = layer_masks(
            self.windows,
            lambda window: additive_mask(
                (distances >= 0) & (distances < window) if window else distances >= 0, self.dtype
            ),
        )
        cache = PagedView(self.cache, *addresses)
        inputs = self.settings | {"cache" if "cache" in self.parameters else "past_key_values": cache}
        if "logits_to_keep" in self.parameters:
            inputs["logits_to_keep"] = max(1, *(chunk.wanted for chunk in chunks))
        logits = self.model(
            input_ids=input_ids,
            position_ids=position_ids,
            attention_mask=mask,
            use_cache=True,
            **inputs,
        ).logits
        if not self.cache.pools:
            raise NotImplementedError(f"PENCIL needs a key-value cache, which {type(self.model).__name__} ignores.")
        return [rows[len(rows) - chunk.wanted :] for chunk, rows in zip(chunks, logits, strict=True)]


class PagedView(Cache):
    """The paged cache as a model sees it in one pass: new keys and values go in, and each row's blocks come out."""

    def __init__(self, cache: KVCache, table: Tensor, real: Tensor, slots: Tensor) -> None:
        super().__init__(layers=[])
        self.cache = cache
        self.addresses: dict[torch.device, tuple[Tensor, ...]] = {table.device: (table, real, slots)}

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        """`[rows, heads, tokens, size]` each, to `[rows, heads, positions, size]`."""
        if (device := keys.device) not in self.addresses:
            self.addresses[device] = tuple(each.to(device) for each in next(iter(self.addresses.values())))
        (table, real, slots), (rows, _, width, _) = self.addresses[device], keys.shape
        shapes, seen = [new.shape[1::2] for new in (keys, values)], []
        pools = self.cache.layer(layer_idx, [(BLOCK_SIZE, *shape) for shape in shapes], values)
        for pool, new, shape in zip(pools, (keys, values), shapes, strict=True):
            new = new.transpose(1, 2).reshape(-1, *shape).type_as(pool)
            pool.view(-1, *shape).index_copy_(0, slots, new if real.numel() == rows * width else new[real])
            seen.append(pool.index_select(0, table).view(rows, -1, *shape).transpose(1, 2))
        return tuple(seen)


def _similar(chunks: list[Chunk]) -> Iterator[list[Chunk]]:
    """Batches in which padding at most doubles the tokens and the keys, so that one long row does not widen all."""
    batches: list[list[Chunk]] = []
    sizes: list[tuple[int, int, int, int]] = []  # the most tokens and their sum; the most keys and their sum
    for chunk in sorted(chunks, key=lambda chunk: (-len(chunk.tokens), -chunk.start)):
        count, length = len(chunk.tokens), chunk.start + len(chunk.tokens)
        for index, (width, tokens, longest, keys) in enumerate(sizes):
            rows, longest = len(batches[index]) + 1, max(longest, length)
            if rows * width <= 2 * (tokens + count) + BLOCK_SIZE and rows * longest <= 2 * (
                keys + length + rows * BLOCK_SIZE
            ):
                batches[index].append(chunk)
                sizes[index] = width, tokens + count, longest, keys + length
                break
        else:
            batches.append([chunk])
            sizes.append((count, count, length, length))
    return iter(batches)
