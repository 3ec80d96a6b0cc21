"""Cuts a packed row into blocks of queries, each with just the keys that are then alive."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 192
KEY_MULTIPLE = 64


def visibility(erased_at: Tensor, window: int | None) -> Callable[[Tensor, Tensor], Tensor]:
    """A function from indices of queries and keys to whether the one sees the other."""
    length = len(erased_at)
    erased_so_far = torch.bincount(erased_at, minlength=length + 1).cumsum(0)[:length]
    positions = torch.arange(length, device=erased_at.device) - erased_so_far

    def sees(query: Tensor, key: Tensor) -> Tensor:
        alive = (key <= query) & (query < erased_at[key])
        return alive if window is None else alive & (positions[query] - positions[key] < window)

    return sees


def padded_to(erased_at: Tensor, length: int) -> Tensor:
    """Padding is erased as soon as it is laid out, so it sees only itself."""
    return torch.cat([erased_at, torch.arange(len(erased_at), length, device=erased_at.device) + 1])


class Block(NamedTuple):
    """Some queries, and the keys that are alive for any of them. The context is a stack, so most keys carry over."""

    queries: slice
    keys: Tensor  # their indices
    kept: int  # how many of them are the previous block's first
    bias: Tensor  # [queries, last keys]: 0 or -inf. Every query sees the keys before these.

    def to(self, device: torch.device, dtype: torch.dtype) -> Block:
        return self._replace(keys=self.keys.to(device), bias=self.bias.to(device, dtype))


def plan_blocks(erased_at: Tensor, window: int | None) -> list[Block]:
    sees = visibility(erased_at, window)
    indices = torch.arange(len(erased_at))
    live, blocks = indices[:0], []
    for first in range(0, len(indices), BLOCK):
        queries = indices[first : first + BLOCK]
        survives = erased_at[live] > first
        kept, live = _leading(survives), live[survives]
        seen_by_all = _leading(erased_at[live] > queries[-1]) if window is None else 0
        live = torch.cat([live, queries])
        bias = torch.where(sees(queries[:, None], live[seen_by_all:]), 0.0, -torch.inf)
        # The matrix library builds a kernel for each new shape, so shapes are rounded up.
        padding = (0, -len(live) % KEY_MULTIPLE)
        blocks.append(
            Block(slice(first, first + BLOCK), pad(live, padding), kept, pad(bias, padding, value=-torch.inf))
        )
    return blocks


def _leading(flags: Tensor) -> int:
    return int(flags.cumprod(0).sum())
