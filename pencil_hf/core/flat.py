"""Forward passes without padding, for the common model families on a CPU."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from .cache import PencilCache
from .drafts import Costs
from .forward import BLOCK, FlatBatch, FlatForward
from .reads import SEGMENT_TOKENS
from .row import Row

# In these, tokens meet only in a plain softmax attention. Each is tested against an uncached loop.
FAMILIES = (
    *("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma3_text"),
    *("phi", "phi3", "olmo2", "granite", "smollm3", "starcoder2"),
)
KNOWN_PACKAGES = ("transformers.", "torch.nn.", "peft.")
PASS_TOKENS = 1024  # Bounds the activations of long prompts.
DRAFTED_PASS_TOKENS = 96  # Enough for the matrix products to run at full speed.
WARM_UP = 256  # Packing and recording wait until the run has cost this many tokens' work,
REPAID_AFTER = 32  # and need room for this many more tokens in a row to repay them.
COSTS = Costs(of_pass=24, of_row=4, first_chance=0.35)
LONE_COSTS = Costs(of_pass=24, of_row=4, block=BLOCK, first_chance=0.3)
HALF_PRECISION_COSTS = Costs(of_pass=24, of_row=8, block=BLOCK, first_chance=0.35)  # oneDNN then attends too


def runs_flat(model: Any) -> bool:
    """Whether `model` is a stock one of `FAMILIES`, with nothing in it that could rely on the usual batch shape."""
    config = model.config
    if config.model_type not in FAMILIES or getattr(config, "attn_logit_softcapping", None):
        return False
    if getattr(model, "hf_quantizer", None) or torch.is_autocast_enabled("cpu"):
        return False
    return all(
        "forward" not in vars(module) and type(module).forward.__module__.startswith(KNOWN_PACKAGES)
        for module in model.modules()
    ) and all(type(weight) is torch.nn.Parameter and weight.is_cpu for weight in model.parameters())


class FlatPasses:
    """Lays all rows' unread tokens end to end, so that matrix products see no padding and attention no dead keys."""

    max_rows = 64

    def __init__(self, model: Any, cache: PencilCache) -> None:
        self.cache, self.forward = cache, FlatForward(model, cache)
        self.work = 0.0

    def costs(self, rows: int) -> Costs:
        if rows == 1:
            return LONE_COSTS
        return COSTS if self.forward.attention.dtype.itemsize > 2 else HALF_PRECISION_COSTS

    def running(self) -> AbstractContextManager[Any]:
        return torch.inference_mode()

    def has_room(self, rows: list[Row], tokens_per_row: float) -> bool:
        """Whether another row should join. A few with drafts fill a pass, and more crowd the processor's cache."""
        tokens = sum(max(len(row.context) - row.cached, tokens_per_row) for row in rows)
        return len(rows) < self.max_rows and tokens < (DRAFTED_PASS_TOKENS if tokens_per_row > 1 else PASS_TOKENS)

    def __call__(self, rows: list[Row], drafts: list[list[int]]) -> torch.Tensor:
        """Logits after each context and each token of its draft: `[sum(1 + len(draft)), vocabulary]`."""
        reads = [row.context[row.cached :] + draft for row, draft in zip(rows, drafts, strict=True)]
        if not self.forward.is_prepared:
            self.work += COSTS.of_pass + sum(map(len, reads))
            if self.work >= WARM_UP and max(row.room for row in rows) >= REPAID_AFTER:
                self.forward.prepare()

        batch, logits, block = FlatBatch(), [], self.costs(len(rows)).block
        for slot, (row, read) in enumerate(zip(rows, reads, strict=True)):
            for offset in range(0, len(read), SEGMENT_TOKENS):
                if len(batch.tokens) >= PASS_TOKENS:
                    logits.append(self.forward(batch))
                    batch = FlatBatch()
                piece, start = read[offset : offset + SEGMENT_TOKENS], row.cached + offset
                batch.add(slot, start, piece, first_wanted=max(len(row.context) - 1 - start, 0))
            if len(read) > 2:
                batch.pad(-len(read) % block)
        logits.append(self.forward(batch))
        return torch.cat(logits) if len(logits) > 1 else logits[0]
