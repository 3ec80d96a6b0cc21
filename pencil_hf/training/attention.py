"""`forward` without padding or a square mask: one row for the batch, and attention that skips erased keys."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..core.architecture import attention_windows, layer_masks
from ..core.forward import ForwardRule, dense_mask
from ..core.internals import attention_name
from ..core.packing import PackedRow, concatenate
from ..runners.lazy_mask import LazyMask, is_stock_sdpa
from .block_attention import BlockAttention
from .blocks import Block, plan_blocks
from .flex import flex_kernel, flex_mask


class PackedRule(ForwardRule):
    """Time and memory grow linearly with the traces. Other attention than SDPA gets the core's square masks."""

    def arrange(self, module: Any, rows: list[PackedRow], device: torch.device) -> tuple[list[PackedRow], Any]:
        if not (self.packs and is_stock_sdpa(attention_name(module.config))):
            return super().arrange(module, rows, device)
        row = concatenate(rows)
        layout = {"positions": torch.from_numpy(row.positions), "erased_at": torch.from_numpy(row.erased_at)}
        return [row], layer_masks(
            attention_windows(module.config),
            lambda window: PackedMask.over(len(row.sources), module.dtype, device, window=window, plans={}, **layout),
        )


class PackedMask(LazyMask):
    """Token `i` sees token `j` when `j <= i < erased_at[j]`, and their positions are within `window`."""

    positions: Tensor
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
        positions, erased_at = (each[None].to(self.device) for each in (self.positions, self.erased_at))
        return dense_mask(positions, erased_at, self.window, self.dtype)

    @cached_property
    def _blocks(self) -> list[Block]:
        """Planned on the CPU, where reading a length back does not wait for a device."""
        return plan_blocks(self.erased_at, self.window)
