"""FlexAttention over a packed row, on the GPUs where it builds."""

import warnings
from collections.abc import Callable
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from .blocks import padded_to, visibility

TILE = 128  # FlexAttention's
# Its kernel for under 128 queries does not build for grouped heads.
USUAL = {"BACKEND": "TRITON"}
# Its default tiles overflow the shared memory of many consumer cards.
SMALL = (
    USUAL
    | {"num_stages": 1}
    | dict.fromkeys(["BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2"], 32)
)


@cache
def flex_kernel(
    device: torch.device, dtype: torch.dtype, key_size: int, value_size: int, window: int | None
) -> Callable[..., Any] | None:
    """FlexAttention with the first options that run forward and backward on a trial; `None` if none do."""
    if device.type != "cuda" or dtype == torch.float64 or min(key_size, value_size) < 16 or not find_spec("triton"):
        return None
    for options in (USUAL, SMALL):
        kernel = partial(_compiled(), kernel_options=options)
        try:
            _try(kernel, device, dtype, (key_size, key_size, value_size), window)
        except Exception as error:  # The compiler wraps its failures in many types.
            cause = error
        else:
            return kernel
    warnings.warn(f"FlexAttention does not build here, so PENCIL trains with a slower attention: {cause}", stacklevel=2)
    return None


def flex_mask(erased_at: Tensor, window: int | None) -> Any:
    """FlexAttention's list of the tiles that hold a live key; within them it asks `sees`."""
    from torch.nn.attention.flex_attention import BlockMask

    length = len(erased_at)
    erased_at = padded_to(erased_at, length + -length % TILE)  # The kernel asks about whole tiles.
    sees = visibility(erased_at, window)
    starts = torch.arange(0, length, TILE, device=erased_at.device)
    needed = (starts <= starts[:, None]) & (starts[:, None] < erased_at.view(-1, TILE).amax(1))
    return BlockMask.from_kv_blocks(
        needed.sum(1, dtype=torch.int32)[None, None],
        needed.int().argsort(dim=1, descending=True, stable=True).int()[None, None],
        BLOCK_SIZE=TILE,
        mask_mod=lambda batch, head, query, key: sees(query, key),
        seq_lengths=(length, length),
    )


@cache
def _compiled() -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, dynamic=True)


def _try(kernel: Any, device: torch.device, dtype: torch.dtype, sizes: tuple[int, ...], window: int | None) -> None:
    tokens = 2 * TILE + 1
    # The trial is no part of the caller's graph, which gradient checkpointing may be recording.
    with torch.inference_mode(False), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(*[lambda x: x] * 2):
        states = [torch.zeros(1, tokens, 2, size, dtype=dtype, device=device, requires_grad=True) for size in sizes]
        mask = flex_mask(torch.full((tokens,), tokens, device=device), window)
        kernel(*(each.transpose(1, 2) for each in states), block_mask=mask, enable_gqa=True).sum().backward()
