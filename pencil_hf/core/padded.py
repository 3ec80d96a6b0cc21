"""Forward passes through the standard contract: a padded batch, a 4D mask and a `PencilCache`."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from .cache import PencilCache
from .drafts import Costs
from .masks import causal_mask
from .row import Row
from .support import STOCK, attention_windows

# A row with more unread tokens than this reads them alone, so that it does not pad the others.
LONGEST_SHARED_READ = 32
# Masks grow with the square of a read, so long prompts are read in pieces.
LONGEST_READ = 1024
CPU_COSTS = Costs(of_pass=24, of_row=2, first_chance=0.6, is_padded=True)  # One draft widens every row.
LONE_CPU_COSTS = Costs(of_pass=24, of_row=2, first_chance=0.35)
GPU_COSTS = Costs(of_pass=1024, of_row=4, is_padded=True)
MISREAD_MASKS = ("flash", "flex", "paged")


class PaddedPasses:
    """Runs any causal LM that takes `position_ids`, an additive mask and a cache, on any device."""

    def __init__(self, model: Any, cache: PencilCache) -> None:
        self.model, self.cache = model, cache
        self.device, self.dtype = model.device, model.dtype
        self.windows = attention_windows(model.config)
        self.may_skip_mask = type(model).__module__.startswith(STOCK) and not any(self.windows.values())
        parameters = inspect.signature(type(model).forward).parameters
        if "position_ids" not in parameters:
            raise NotImplementedError(f"PENCIL needs position_ids, which {type(model).__name__}.forward does not take.")
        self.cache_name = "cache" if "cache" in parameters else "past_key_values"
        self.trims_logits = "logits_to_keep" in parameters
        self.max_rows = 64 if self.device.type == "cpu" else 256

    def costs(self, rows: int) -> Costs:
        if self.device.type != "cpu":
            return GPU_COSTS
        return CPU_COSTS if rows > 1 else LONE_CPU_COSTS

    @contextmanager
    def running(self) -> Iterator[None]:
        """Turns off dropout, gradient checkpointing and attention that misreads masks, and puts them back."""
        config, training = self.model.config, [module for module in self.model.modules() if module.training]
        attention = config._attn_implementation
        swap = any(kind in (attention or "") for kind in MISREAD_MASKS)
        try:
            for module in training:
                module.training = False
            if swap:
                config._attn_implementation = "sdpa" if self.model._supports_sdpa else "eager"
            with torch.no_grad():
                yield
        finally:
            for module in training:
                module.training = True
            if swap:
                config._attn_implementation = attention

    def has_room(self, rows: list[Row], tokens_per_row: float) -> bool:
        return len(rows) < self.max_rows

    def __call__(self, rows: list[Row], drafts: list[list[int]]) -> torch.Tensor:
        """Logits after each context and each token of its draft: `[sum(1 + len(draft)), vocabulary]`."""
        longest = LONGEST_SHARED_READ if len(rows) > 1 else LONGEST_READ
        for slot, row in enumerate(rows):
            while len(row.context) - row.cached > longest:
                piece = row.context[row.cached : min(row.cached + LONGEST_READ, len(row.context) - 1)]
                self._forward([piece], [row.cached], slot, keep=1)
                row.cached += len(piece)

        reads = [row.context[row.cached :] + draft for row, draft in zip(rows, drafts, strict=True)]
        firsts = [len(row.context) - row.cached - 1 for row in rows]
        skipped = min(firsts)
        logits = self._forward(reads, [row.cached for row in rows], 0, keep=max(map(len, reads)) - skipped)
        if len(rows) + sum(map(len, drafts)) == logits.shape[:2].numel():
            return logits.flatten(0, 1)
        return torch.cat([logits[i, firsts[i] - skipped : len(read) - skipped] for i, read in enumerate(reads)])

    def _forward(self, reads: list[list[int]], starts: list[int], first_slot: int, keep: int) -> torch.Tensor:
        width = max(map(len, reads))
        # Padding repeats a row's last token and position. It lands past the row's length, where no real token looks.
        tokens = [read + read[-1:] * (width - len(read)) for read in reads]
        positions = [
            [*range(start, start + len(read)), *[start + len(read) - 1] * (width - len(read))]
            for start, read in zip(starts, reads, strict=True)
        ]
        input_ids, position_ids = torch.from_numpy(np.array([tokens, positions], dtype=np.int64)).to(self.device)

        self.cache.keep(starts, first_slot)
        logits = self.model(
            input_ids=input_ids,
            position_ids=position_ids,
            attention_mask=self._mask(position_ids, starts),
            use_cache=True,
            return_dict=True,
            **{self.cache_name: self.cache},
            **({"logits_to_keep": keep} if self.trims_logits else {}),
        ).logits
        if not self.cache.layers:
            raise NotImplementedError(f"PENCIL needs a key-value cache, which {type(self.model).__name__} ignores.")
        return logits[:, -keep:]

    def _mask(self, position_ids: torch.Tensor, starts: list[int]) -> torch.Tensor | dict[str, torch.Tensor] | None:
        width = position_ids.shape[1]
        # As in the stock `generate`, a mask that would hide nothing is left out. Attention is quicker without.
        if width == 1 and min(starts) == max(starts) and self.may_skip_mask:
            return None
        keys = torch.arange(max(starts) + width, device=self.device)
        masks = {
            kind: causal_mask(position_ids[:, None], keys, size, self.dtype) for kind, size in self.windows.items()
        }
        return masks if len(masks) > 1 else next(iter(masks.values()))
