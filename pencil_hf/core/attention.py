"""Attention for a flat pass: every row's new tokens stand in one sequence, and each sees its own row's live keys."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from .cache import PencilCache
from .reads import MOST_VIEWS, Area, Read, ReadPlan
from .tape import single_step
from .twin import suits_onednn

LARGEST_ROUNDED_SCORE = 32  # Below it, bfloat16 is off by at most 1/8.
SAMPLED_TOKENS = 64
# Float32 products are quicker on few keys. The cache takes the model's dtype for good once it expects a longer row,
# or more numbers in one layer's keys, than this.
SHORT_CONTEXT, SMALL_CACHE = 1024, 1 << 23


def flat_attention(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **kwargs: Any) -> Any:
    """The function that transformers calls: `[1, heads, tokens, size]` each, to `[1, tokens, heads, size]`."""
    return kwargs["pencil_attention"](module.layer_idx, query, key, value, kwargs["scaling"]), None


class LayerViews(dict[Area, tuple[Tensor, Tensor]]):
    """Keys `[rows * heads, size, positions]` and values `[rows * heads, positions, size]`, sliced on first use."""

    def __init__(self, buffers: list[Tensor]) -> None:
        self.buffers = buffers

    def __missing__(self, area: Area) -> tuple[Tensor, Tensor]:
        if len(self) >= MOST_VIEWS:
            self.clear()
        slot, rows, oldest, stop = area
        keys, values = (buffer[slot : slot + rows, :, oldest:stop].flatten(0, 1) for buffer in self.buffers)
        return self.setdefault(area, (keys.mT, values))


class FlatAttention:
    """Writes a pass's keys and values to the cache, and attends. `windows` has each layer's sliding window."""

    def __init__(self, cache: PencilCache, windows: list[int | None], dtype: torch.dtype) -> None:
        self.cache, self.windows = cache, windows
        self.dtype = torch.promote_types(dtype, torch.float32)  # of the cache and the products
        self.plan = ReadPlan()
        self.scores_fit: dict[int, bool] = {}  # For each layer, whether they may be rounded to the model's dtype.
        self.views = [LayerViews([]) for _ in windows]

    @single_step
    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        _, heads, tokens, size = query.shape
        key_heads = key.shape[1]
        group = heads // key_heads
        # Query heads that share a key head become more queries of that one head, so its keys are read once.
        query = query[0] if group == 1 else query.view(key_heads, group, tokens, size).transpose(1, 2).flatten(1, 2)
        if layer not in self.scores_fit:
            self.scores_fit[layer] = _scores_fit(query, key[0], scale)
        plan, length = self.plan, max(self.plan.length, self.cache.expected.length)
        if length > SHORT_CONTEXT or plan.rows * length * key_heads * size > SMALL_CACHE:
            self.dtype = key.dtype
        by_products = self.dtype.itemsize > 2 or self.scores_fit[layer]
        attend = _attend_by_products if by_products else _attend_by_sdpa

        views = self._write(layer, key, value, transpose_keys=by_products)
        reads, sizes = plan.reads(self.windows[layer], key_heads, group, self.dtype)
        query = query.to(self.dtype)
        results = []
        for read, piece in zip(reads, query.split_with_sizes(sizes, 1) if len(reads) > 1 else [query], strict=True):
            if (rows := read.area[1]) == 1:
                results.append(attend(piece, *views[read.area], read, scale))
            else:
                by_row = piece.unflatten(1, (rows, -1)).transpose(0, 1).flatten(0, 1)
                attended = attend(by_row, *views[read.area], read, scale)
                results.append(attended.unflatten(0, (rows, key_heads)).transpose(0, 1).flatten(1, 2))
        attended = torch.cat(results, 1) if len(results) > 1 else results[0]
        output = value.new_empty(1, tokens, heads, size)
        output.view(tokens, key_heads, -1).copy_(attended.view(key_heads, tokens, -1).transpose(0, 1))
        return output

    def _write(self, layer: int, key: Tensor, value: Tensor, transpose_keys: bool) -> LayerViews:
        plan, key, value = self.plan, key.to(self.dtype), value.to(self.dtype)
        buffers = self.cache.layer(layer).reserve(key, value, plan.rows, plan.length, transpose_keys)
        for buffer, new in zip(buffers, (key, value), strict=True):
            plan.write(buffer, new)
        if buffers is not self.views[layer].buffers:
            self.views[layer] = LayerViews(buffers)
        return self.views[layer]


def _scores_fit(query: Tensor, key: Tensor, scale: float) -> bool:
    """Judged on a layer's first tokens. In some models scores lie close together in the thousands, and need SDPA."""
    if query.dtype != torch.bfloat16 or not suits_onednn(query.dtype):
        return False
    scores = query[:, :SAMPLED_TOKENS].float() @ key[:, :SAMPLED_TOKENS].float().mT
    return float(scores.abs().max()) * scale < LARGEST_ROUNDED_SCORE


def _attend_by_products(query: Tensor, keys: Tensor, values: Tensor, read: Read, scale: float) -> Tensor:
    """As transformers' eager attention does. For a few queries it takes half the time of SDPA."""
    _, scores, last_scores, mask = read
    scores.baddbmm_(query, keys, beta=0, alpha=scale)
    last_scores.add_(mask)
    return torch.bmm(torch.softmax(scores, -1, out=scores), values)


def _attend_by_sdpa(query: Tensor, keys: Tensor, values: Tensor, read: Read, scale: float) -> Tensor:
    mask = pad(read.mask, (keys.shape[-1] - read.mask.shape[-1], 0))
    mask = mask.view(1, -1, *mask.shape[-2:])
    return scaled_dot_product_attention(query[None], keys.mT[None], values[None], mask, scale=scale)[0]
