"""`forward` without padding or a square mask: one row for the batch, and attention that skips erased keys."""

from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ..core.forward import ForwardRule, Row, Span
from ..runners.architecture import attention_windows, erases_by_mask
from ..runners.lazy_mask import LazyMask, is_stock_sdpa
from ..runners.masks import (
    additive_mask,
    attention_name,
    layer_masks,
    reads_4d_masks,
)
from .block_attention import BlockAttention
from .blocks import Block, padded_to, plan_blocks, visibility
from .flex import flex_kernel, flex_mask
from .packed_row import concatenate, pack


class PackedRule(ForwardRule):
    """Reads each token about once, where the model can forget by mask. With SDPA, time and memory grow linearly."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.packs = erases_by_mask(model)
        self.noises: dict[int, float] = {}  # for each module in a pass, NEFTune's own strength

    def arrangement(self, module: Any) -> Any:
        if not (self.packs and reads_4d_masks(module.config)):
            arrange = super().arrangement(module)
        elif is_stock_sdpa(attention_name(module.config)) and not torch.compiler.is_compiling():
            arrange = self._one_row  # PyTorch's compiler cannot follow its lazy mask.
        else:
            arrange = self._square_masks
        return partial(self._scale_noise, arrange)

    def after(self, module: Any, *args: Any) -> Any:
        try:
            return super().after(module, *args)
        finally:
            if id(module) in self.noises:
                module.get_input_embeddings().neftune_noise_alpha = self.noises.pop(id(module))

    def separates(self, module: Any) -> bool:
        return self.packs and not reads_4d_masks(module.config)

    def _scale_noise(self, arrange: Any, module: Any, spans: list[Span], device: torch.device) -> Any:
        """NEFTune divides its noise by the root of the row's length, which packing stretches."""
        rows, mask = arrange(module, spans, device)
        if module.training and hasattr(embedding := module.get_input_embeddings(), "neftune_noise_alpha"):
            stretch = max(len(row.sources) for row in rows) / max(len(span.tokens) for span in spans)
            self.noises[id(module)] = embedding.neftune_noise_alpha
            embedding.neftune_noise_alpha *= stretch**0.5
        return rows, mask

    def _one_row(self, module: Any, spans: list[Span], device: torch.device) -> tuple[list[Row], Any]:
        row, erased_at = concatenate([pack(span, self.markers) for span in spans])
        over = partial(PackedMask.over, len(erased_at), module.dtype, device, erased_at=torch.from_numpy(erased_at))
        return [row], layer_masks(attention_windows(module.config), lambda window: over(window=window, plans={}))

    def _square_masks(self, module: Any, spans: list[Span], device: torch.device) -> tuple[list[Row], Any]:
        packed = [pack(span, self.markers) for span in spans]
        width = max(len(erased_at) for _, erased_at in packed)
        times = [padded_to(torch.from_numpy(erased_at).to(device), width) for _, erased_at in packed]
        return [row for row, _ in packed], layer_masks(
            attention_windows(module.config), partial(_square_mask, times, dtype=module.dtype)
        )


def _square_mask(erased_at: list[Tensor], window: int | None, dtype: torch.dtype) -> Tensor:
    """`[rows, 1, tokens, tokens]`."""
    tokens = torch.arange(len(erased_at[0]), device=erased_at[0].device)
    visible = torch.stack([visibility(row, window)(tokens[:, None], tokens) for row in erased_at])
    return additive_mask(visible[:, None], dtype)


class PackedMask(LazyMask):
    """Token `i` sees token `j` when `j <= i < erased_at[j]`, and their positions are within `window`."""

    erased_at: Tensor
    window: int | None
    plans: dict[Any, Any]  # worked out once for all the layers on a device

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
        device, dtype = query.device, query.dtype
        if not dropout and (flex := flex_kernel(device, dtype, query.shape[-1], value.shape[-1], self.window)):
            if device not in self.plans:
                self.plans[device] = flex_mask(self.erased_at.to(device), self.window)
            return flex(query, key, value, block_mask=self.plans[device], scale=scale, enable_gqa=True)
        if (device, dtype) not in self.plans:
            self.plans[device, dtype] = [block.to(device, dtype) for block in self._blocks]
        attended = BlockAttention.apply(query[0] * scale, key[0], value[0], self.plans[device, dtype], dropout)
        return attended.transpose(0, 1)[None]

    def dense(self) -> Tensor:
        return self._dense

    @cached_property
    def _dense(self) -> Tensor:
        return _square_mask([self.erased_at.to(self.device)], self.window, self.dtype)

    @cached_property
    def _blocks(self) -> list[Block]:
        """Planned on the CPU, where reading a length back does not wait for a device."""
        return plan_blocks(self.erased_at, self.window)
