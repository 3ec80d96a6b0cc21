"""The runner for CUDA: packed rows, and paged attention in Triton. Nothing in a pass waits for the device.

The kernel takes its lengths as data, so it is built once for each shape of head, not for each shape of pass.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from .batch import Attention, Batch
from .kv_cache import BLOCK_SIZE
from .packed import Attend, PackedRunner

QUERIES, KEYS = 16, 32  # in a tile. Small, so that it fits the shared memory of any card.


class CudaRunner(PackedRunner):
    max_batch_tokens = 8192
    max_prefill_tokens = 4096
    costs = 512.0, 1.0, 0.0  # A pass is bound by launching kernels and reading weights, so drafts come almost free.

    def attention(self, batch: Batch) -> Attend:
        return partial(self._attend, batch, {})

    def _attend(
        self,
        batch: Batch,
        plans: dict[Any, Any],
        layer: int,
        shape: Attention,
        query: Tensor,
        key: Tensor,
        value: Tensor,
    ) -> Tensor:
        group = shape.heads // shape.key_heads
        if (query.device, group) not in plans:
            plans[query.device, group] = [
                torch.from_numpy(each).to(query.device, non_blocking=True) for each in _plan(batch, group)
            ]
        slots, tiles, blocks = plans[query.device, group]
        pools = self.cache.layer(layer, [(BLOCK_SIZE, *new.shape[1:]) for new in (key, value)], value)
        for pool, new in zip(pools, (key, value), strict=True):
            pool.flatten(0, 1).index_copy_(0, slots, new.to(pool.dtype))
        out = query.new_empty(len(query), shape.heads, shape.value_size)
        with torch.cuda.device_of(query):
            paged_attention[len(tiles), shape.key_heads](
                out, query.to(pools[0].dtype).contiguous(), *pools, tiles, blocks, shape.scale, **kernel_settings(shape)
            )
        return out


def kernel_settings(shape: Attention) -> dict[str, Any]:
    sizes = {"KEY_SIZE": shape.key_size, "VALUE_SIZE": shape.value_size}
    padded = {f"PADDED_{name}": max(triton.next_power_of_2(size), 16) for name, size in sizes.items()}
    heads = {"HEADS": shape.heads, "KEY_HEADS": shape.key_heads, "WINDOW": shape.window or 1 << 30}
    return sizes | padded | heads | {"BLOCK": BLOCK_SIZE, "QUERIES": QUERIES, "KEYS": KEYS, "num_stages": 1}


def _plan(batch: Batch, group: int) -> tuple[np.ndarray, ...]:
    """Each token's slot in the cache; and for each tile of queries, its chunk's first four fields and its first row."""
    counts, positions = batch.chunks[:, 1], np.array(batch.positions)
    slots = (
        batch.blocks[batch.chunks[:, 3].repeat(counts) + positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
    )
    each = -(-counts * group // QUERIES)
    tiles = batch.chunks.repeat(each, axis=0)
    tiles[:, 4] = (np.arange(len(tiles)) - (each.cumsum() - each).repeat(each)) * QUERIES
    return slots, tiles, batch.blocks


@triton.jit
def paged_attention(  # type: ignore[no-untyped-def]
    out,
    queries,
    keys,
    values,
    tiles,
    blocks,
    scale,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_KEY_SIZE: tl.constexpr,
    PADDED_VALUE_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """One tile of one sequence's queries for one key head. The heads that share it are more rows of the tile."""
    tile, head, group = tiles + 5 * tl.program_id(0), tl.program_id(1), HEADS // KEY_HEADS
    first_token, count, start = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    table, first_row = blocks + tl.load(tile + 3), tl.load(tile + 4)
    rows = first_row + tl.arange(0, QUERIES)
    offsets = tl.minimum(rows // group, count - 1)  # Spare rows repeat the last token, and are not stored.
    places, positions = (first_token + offsets) * HEADS + head * group + rows % group, start + offsets
    across_key, across_value = tl.arange(0, PADDED_KEY_SIZE)[None, :], tl.arange(0, PADDED_VALUE_SIZE)[None, :]
    query = tl.load(queries + places[:, None] * KEY_SIZE + across_key, across_key < KEY_SIZE, 0.0)

    top, total = tl.full([QUERIES], -1e30, tl.float32), tl.zeros([QUERIES], tl.float32)
    sums = tl.zeros([QUERIES, PADDED_VALUE_SIZE], tl.float32)
    first, stop = tl.maximum(start + first_row // group + 1 - WINDOW, 0) // KEYS * KEYS, tl.max(positions) + 1
    while first < stop:
        at = first + tl.arange(0, KEYS)
        slots = ((tl.load(table + first // BLOCK) * BLOCK + at % BLOCK) * KEY_HEADS + head)[:, None]
        key = tl.load(keys + slots * KEY_SIZE + across_key, across_key < KEY_SIZE, 0.0)
        value = tl.load(values + slots * VALUE_SIZE + across_value, across_value < VALUE_SIZE, 0.0)
        distances = positions[:, None] - at[None, :]
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        scores = tl.where((distances >= 0) & (distances < WINDOW), scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        sums = sums * shrink[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        top, total = new_top, total * shrink + tl.sum(weights, 1)
        first += KEYS
    is_stored = (rows < count * group)[:, None] & (across_value < VALUE_SIZE)
    tl.store(out + places[:, None] * VALUE_SIZE + across_value, sums / total[:, None], is_stored)
