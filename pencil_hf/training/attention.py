"""Attention over a packed row that skips erased keys and never builds a square mask."""

import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import dropout as apply_dropout
from torch.nn.functional import pad
from torch.utils.weak import WeakTensorKeyDictionary
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from ..generation.support import layer_window

PREFIX = "pencil_over_"
BLOCK = 128
KEY_MULTIPLE = 64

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
    blocks = _plan(attention_mask, _blocks, window, query.dtype)
    return _attend_in_blocks(query[0] * scaling, key[0], value[0], blocks, dropout, softcap)[None], None


def _plan(mask: Tensor, make: Callable[..., Any], *settings: Any) -> Any:
    plans = _plans.setdefault(mask, {})
    if settings not in plans:
        plans[settings] = make(mask[0, 0, :, 0].clone(), *settings)  # a view would keep the mask alive
    return plans[settings]


def _visibility(erased_at: Tensor, window: int | None) -> Callable[[Tensor, Tensor], Tensor]:
    """A function from indices of queries and keys to whether the one sees the other."""
    length = len(erased_at)
    erased_so_far = torch.bincount(erased_at, minlength=length + 1).cumsum(0)[:length]
    positions = torch.arange(length, device=erased_at.device) - erased_so_far

    def sees(query: Tensor, key: Tensor) -> Tensor:
        alive = (key <= query) & (query < erased_at[key])
        return alive if window is None else alive & (positions[query] - positions[key] < window)

    return sees


class Block(NamedTuple):
    """Some queries, and the keys that are alive for any of them. The context is a stack, so most keys carry over."""

    kept: int  # how many of the previous block's keys come first
    fresh: Tensor  # the indices of the others
    bias: Tensor  # [queries, last keys]: 0 or -inf. Every query sees the keys before these.


def _blocks(erased_at: Tensor, window: int | None, dtype: torch.dtype) -> list[Block]:
    sees = _visibility(erased_at, window)
    indices = torch.arange(len(erased_at), device=erased_at.device)
    zero = torch.zeros((), dtype=dtype, device=erased_at.device)
    live, blocks = indices[:0], []
    for queries in indices.split(BLOCK):
        survives = erased_at[live] > queries[0]
        kept, live = _leading(survives), live[survives]
        seen_by_all = _leading(erased_at[live] > queries[-1]) if window is None else 0
        live = torch.cat([live, queries])
        bias = torch.where(sees(queries[:, None], live[seen_by_all:]), zero, -torch.inf)
        # The matrix library builds a kernel for each new shape, so shapes are rounded up.
        padding = (0, -len(live) % KEY_MULTIPLE)
        blocks.append(Block(kept, pad(live[kept:], padding), pad(bias, padding, value=-torch.inf)))
    return blocks


def _leading(flags: Tensor) -> int:
    return int(flags.cumprod(0).sum())


def _live_states(states: Tensor, blocks: list[Block], axis: int) -> Iterator[Tensor]:
    """Each block's keys or values, with the tokens along `axis`: the layout that its product and gradient have."""
    # One gather for all blocks: one each would make the backward pass quadratic.
    fresh = states.transpose(0, 1).index_select(0, torch.cat([block.fresh for block in blocks]))
    live = fresh.new_empty(0, *fresh.shape[1:]).movedim(0, axis)
    for block, new in zip(blocks, fresh.split([len(block.fresh) for block in blocks]), strict=True):
        live = torch.cat([live.narrow(axis, 0, block.kept), new.movedim(0, axis)], dim=axis)
        yield live


def _attend_in_blocks(
    query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], dropout: float, softcap: float | None
) -> Tensor:
    """`[heads, tokens, size]` in, `[tokens, heads, size]` out. Heads that share their keys are stacked as queries."""
    heads, outputs = len(query), []
    parts = query.split(BLOCK, dim=1), _live_states(key, blocks, axis=2), _live_states(value, blocks, axis=1)
    for block, queries, keys, values in zip(blocks, *parts, strict=True):
        count = queries.shape[1]
        scores = torch.bmm(queries.contiguous().view(len(key), -1, queries.shape[2]), keys)
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        # Adding a constant changes no gradient, and autograd would copy all the scores to track it.
        scores.detach().view(heads, count, -1)[..., -block.bias.shape[1] :].add_(block.bias)
        output = torch.bmm(apply_dropout(scores.softmax(-1), dropout), values)
        outputs.append(output.view(heads, count, -1).transpose(0, 1))
    return torch.cat(outputs)


def _flex_mask(erased_at: Tensor, window: int | None) -> Any:
    """FlexAttention's list of the tiles that hold a live key; within them it asks `sees`."""
    from torch.nn.attention.flex_attention import BlockMask

    length = len(erased_at)
    padding = -length % BLOCK
    # The kernel asks about whole tiles. Padding is erased as soon as it is laid out.
    erased_at = torch.cat([erased_at, torch.arange(length, length + padding, device=erased_at.device) + 1])
    sees = _visibility(erased_at, window)
    starts = torch.arange(0, length, BLOCK, device=erased_at.device)
    needed = (starts <= starts[:, None]) & (starts[:, None] < erased_at.view(-1, BLOCK).amax(1))
    return BlockMask.from_kv_blocks(
        needed.sum(1, dtype=torch.int32)[None, None],
        needed.int().argsort(dim=1, descending=True, stable=True).int()[None, None],
        BLOCK_SIZE=BLOCK,
        mask_mod=lambda batch, head, query, key: sees(query, key),
        seq_lengths=(length, length),
    )


@cache
def _compiled_flex() -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, dynamic=True)
