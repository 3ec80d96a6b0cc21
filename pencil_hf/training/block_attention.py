"""Attention over a packed row, a block of queries at a time, and its gradient."""

from typing import Any

import torch
from torch import Tensor

from .blocks import Block

KEPT_WEIGHTS = 1 << 27  # A layer keeps this many for the backward pass, which works the others out again.


class BlockAttention(torch.autograd.Function):
    """Scaled queries, keys and values `[heads, tokens, size]` in, `[tokens, heads, size]` out.

    Autograd could find the gradient, but it would keep every block's copy of the keys and values.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], dropout: float) -> Tensor:
        heads, tokens, size = len(query), query.shape[1], value.shape[-1]
        key, value, output = key.contiguous(), value.contiguous(), value.new_empty(tokens, heads, size)
        kept, dropped = [], []
        room = KEPT_WEIGHTS if any(ctx.needs_input_grad) else 0
        for block in blocks:
            keys, values = _live(block, key, value)
            weights = _weights(block, _stacked(block, query, len(key)), keys)
            if (room := room - weights.numel()) >= 0:
                kept.append(weights)
            if dropout:
                dropped.append(torch.rand_like(weights, dtype=torch.float32) < dropout)
                weights = _drop(weights, dropped[-1], dropout)
            output[block.queries] = torch.bmm(weights, values).view(heads, -1, size).transpose(0, 1)
        ctx.blocks, ctx.dropout, ctx.kept = blocks, dropout, len(kept)
        ctx.save_for_backward(query, key, value, *kept, *dropped)
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("Attention over a packed row has no second derivative, as create_graph needs.")
        query, key, value, *saved = ctx.saved_tensors
        kept, dropped, d_output = saved[: ctx.kept], saved[ctx.kept :], d_output.transpose(0, 1)
        d_query, d_key, d_value = torch.empty_like(query), StackSum(key, ctx.blocks), StackSum(value, ctx.blocks)
        for index, block in enumerate(ctx.blocks):
            queries, d_attended = _stacked(block, query, len(key)), _stacked(block, d_output, len(key))
            keys, values = _live(block, key, value)
            weights = kept[index] if index < len(kept) else _weights(block, queries, keys)
            used, d_weights = weights, torch.bmm(d_attended, values.mT)
            if ctx.dropout:
                used, d_weights = (_drop(each, dropped[index], ctx.dropout) for each in (weights, d_weights))
            d_value.add(block, torch.bmm(used.mT, d_attended))
            d_scores = torch._softmax_backward_data(d_weights, weights, -1, weights.dtype, grad_input=d_weights)
            d_query[:, block.queries] = torch.bmm(d_scores, keys).view(len(query), -1, query.shape[-1])
            d_key.add(block, torch.bmm(d_scores.mT, queries))
        return d_query, d_key.total(), d_value.total(), None, None


def _live(block: Block, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    heads, tokens, _ = key.shape
    rows = (torch.arange(0, heads * tokens, tokens, device=key.device)[:, None] + block.keys).flatten()
    keys, values = (each.flatten(0, 1).index_select(0, rows).view(heads, -1, each.shape[-1]) for each in (key, value))
    return keys, values


def _stacked(block: Block, states: Tensor, key_heads: int) -> Tensor:
    """The block's part of `states`. Heads that share their keys become more queries of one head."""
    return states[:, block.queries].contiguous().view(key_heads, -1, states.shape[-1])


def _weights(block: Block, queries: Tensor, keys: Tensor) -> Tensor:
    scores = torch.bmm(queries, keys.mT)
    count, last_keys = block.bias.shape
    scores.view(-1, count, scores.shape[-1])[..., -last_keys:].add_(block.bias)
    return torch.softmax(scores, -1, out=scores)


def _drop(weights: Tensor, dropped: Tensor, dropout: float) -> Tensor:
    return (weights / (1 - dropout)).masked_fill_(dropped, 0)


class StackSum:
    """Sums the blocks' gradients for keys or values. A key's sum stays in a stack for as long as it carries over."""

    def __init__(self, states: Tensor, blocks: list[Block]) -> None:
        heads, tokens, size = states.shape
        exact = torch.promote_types(states.dtype, torch.float32)  # a prompt's keys have a term from every block
        self.stack = states.new_empty(heads, max(len(block.keys) for block in blocks), size, dtype=exact)
        self.sums = states.new_zeros(tokens, heads, size, dtype=exact)
        self.keys = blocks[0].keys[:0]

    def add(self, block: Block, gradient: Tensor) -> None:
        self._pop(block.kept)
        self.keys = block.keys
        self.stack[:, block.kept : len(block.keys)] = 0
        self.stack[:, : len(block.keys)].add_(gradient)

    def total(self) -> Tensor:
        self._pop(0)
        return self.sums.transpose(0, 1)

    def _pop(self, kept: int) -> None:
        popped = self.stack[:, kept : len(self.keys)].transpose(0, 1)
        self.sums.flatten(1).index_add_(0, self.keys[kept:], popped.flatten(1))
