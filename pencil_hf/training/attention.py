"""Attention over a packed row that skips erased keys and never builds a square mask."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from ..core.support import layer_window
from .block_attention import BlockAttention
from .blocks import plan_blocks, visibility

PREFIX = "pencil_over_"
TILE = 128  # FlexAttention's

# What a mask means is worked out once for all layers, and lives as long as the mask does.
_plans: WeakTensorKeyDictionary = WeakTensorKeyDictionary()


def packed_mask(erased_at: Tensor) -> Tensor:
    """Encodes a row's layout as an `attention_mask` of shape `[1, 1, tokens, 2]`.

    Models hand a 4D mask to their attention untouched, and stock attention raises on this shape where it would
    ignore a keyword. The second column makes the mask sum to the number of tokens, which is how trainers count them.
    """
    return torch.stack([erased_at, 1 - erased_at], dim=-1)[None, None]


def use_packed_attention(model: PreTrainedModel) -> None:
    """Lets the model read packed rows. Other inputs go to the attention it had, and its saved config is unchanged."""
    stock = model.config._attn_implementation
    if stock.startswith(PREFIX):
        return
    if stock not in ("sdpa", "eager"):
        raise ValueError(f"PENCIL training needs attn_implementation 'sdpa' or 'eager', but the model has {stock!r}.")
    AttentionInterface.register(PREFIX + stock, partial(_attention, stock))
    AttentionMaskInterface.register(PREFIX + stock, AttentionMaskInterface()[stock])
    model.set_attn_implementation(PREFIX + stock)
    if model.config._attn_implementation == stock:
        raise NotImplementedError(
            f"{type(model).__name__} does not use transformers' AttentionInterface, so it cannot read packed rows."
        )


def _attention(
    stock: str, module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **kwargs: Any
) -> tuple[Tensor, Tensor | None]:
    if attention_mask is None or attention_mask.dtype != torch.long:
        # Each architecture keeps its own eager attention beside its layers.
        eager = stock == "eager"
        attend = sys.modules[type(module).__module__].eager_attention_forward if eager else AttentionInterface()[stock]
        return attend(module, query, key, value, attention_mask, **kwargs)
    if kwargs.get("s_aux") is not None:
        raise NotImplementedError("PENCIL training does not support attention sinks.")

    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (part.to(torch.get_autocast_dtype(query.device.type)) for part in (query, key, value))
    scaling = kwargs.get("scaling") or query.shape[-1] ** -0.5
    dropout, window = kwargs.get("dropout", 0.0), layer_window(module.config, getattr(module, "layer_idx", None))
    softcap = kwargs.get("softcap") if stock == "eager" else None  # stock sdpa ignores it, and so would generation
    if query.is_cuda and query.dtype != torch.float64 and query.shape[-1] >= 16 and not dropout and not softcap:
        block_mask = _plan(attention_mask, _flex_mask, window)
        output = _compiled_flex()(query, key, value, block_mask=block_mask, scale=scaling, enable_gqa=True)
        return output.transpose(1, 2), None
    blocks = _plan(attention_mask, plan_blocks, window, query.dtype)
    return BlockAttention.apply(query[0] * scaling, key[0], value[0], blocks, dropout, softcap)[None], None


def _plan(mask: Tensor, make: Callable[..., Any], *settings: Any) -> Any:
    plans = _plans.setdefault(mask, {})
    if settings not in plans:
        plans[settings] = make(mask[0, 0, :, 0].clone(), *settings)  # a view would keep the mask alive
    return plans[settings]


def _flex_mask(erased_at: Tensor, window: int | None) -> Any:
    """FlexAttention's list of the tiles that hold a live key; within them it asks `sees`."""
    from torch.nn.attention.flex_attention import BlockMask

    length = len(erased_at)
    padding = -length % TILE
    # The kernel asks about whole tiles. Padding is erased as soon as it is laid out.
    erased_at = torch.cat([erased_at, torch.arange(length, length + padding, device=erased_at.device) + 1])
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
def _compiled_flex() -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, dynamic=True)
