"""A paged key-value cache: memory follows the live contexts, and erasing moves nothing."""

import os
from collections.abc import Sequence as Items
from typing import Any

import torch
from torch import Tensor

from ..core.sequence import Sequence

BLOCK_SIZE = 64
HEAD_SIZES = ("head_dim", "qk_head_dim", "global_head_dim")


class KVCache:
    """Lends blocks of `BLOCK_SIZE` positions to sequences. The pools that hold them grow on demand, up to a budget."""

    def __init__(self, model: Any, max_bytes: int | None = None) -> None:
        self.max_bytes = _free_bytes(model.device) // 2 if max_bytes is None else max_bytes
        self.block_bytes = BLOCK_SIZE * _token_bytes(model)  # a guess, until the pools exist
        self.pools: dict[int, list[Tensor]] = {}  # for each layer its keys and values, `[blocks, ...]`
        self.num_blocks = 0
        self.free_blocks: list[int] = []

    @property
    def max_tokens(self) -> int:
        return self.max_bytes // self.block_bytes * BLOCK_SIZE

    def resize(self, sequence: Sequence, length: int) -> bool:
        """Gives `sequence` just the blocks for `length` tokens. False, and no change, if the budget has too few."""
        blocks, free = sequence.blocks, self.free_blocks
        missing = -(-length // BLOCK_SIZE) - len(blocks)
        if missing > len(free):
            needed, most = self.num_blocks + missing - len(free), self.max_tokens // BLOCK_SIZE
            if needed > most:
                return False
            grown = min(max(needed, self.num_blocks * 3 // 2), most)
            free[:0] = reversed(range(self.num_blocks, grown))
            self.num_blocks = grown
        for _ in range(missing):
            blocks.append(free.pop())
        for _ in range(-missing):
            free.append(blocks.pop())
        return True

    def layer(self, index: int, shapes: Items[Items[int]], like: Tensor) -> list[Tensor]:
        """A layer's pools, in which a block has one of `shapes`. They take the type and the device of `like`."""
        old = self.pools.get(index, [])
        if not old or old[0].shape[0] < self.num_blocks:
            # Zeros, because masked places are still multiplied by their zero weight.
            pools = self.pools[index] = [like.new_zeros(self.num_blocks, *shape) for shape in shapes]
            for pool, before in zip(pools, old, strict=False):
                pool[: len(before)] = before
            measured = sum(pool[0].nbytes for pools in self.pools.values() for pool in pools)
            self.block_bytes = max(self.block_bytes, measured)
        return self.pools[index]


def _token_bytes(model: Any) -> int:
    """From the config, erring on the large side. Layers without keys count for nothing."""
    config = model.config.get_text_config(decoder=True)
    fields = {name: value for name, value in vars(config).items() if isinstance(value, int)}  # not those set by layer
    heads, width = fields.get("num_attention_heads") or 1, model.get_input_embeddings().weight.shape[1]
    size = max(16, width // heads, *(value for name, value in fields.items() if name in HEAD_SIZES))
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * getattr(config, "num_hidden_layers", 1)
    layers = sum(kind not in ("linear_attention", "mamba", "conv", "mlp", "moe") for kind in kinds)
    return max(2 * layers * (fields.get("num_key_value_heads") or heads) * size * model.dtype.itemsize, 1)


def _free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        # The system lends out memory that looks taken, so half of all there is counts as free. Windows cannot say.
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 if hasattr(os, "sysconf") else 8 << 30
    idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + idle
