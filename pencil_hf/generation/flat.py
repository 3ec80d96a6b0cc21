"""Forward passes without padding, for the common model families on a CPU."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface

from .attention import FlatAttention, Segment, flat_attention
from .cache import PencilCache
from .row import Row
from .support import attention_windows
from .twin import can_pack, make_twin

# In these, tokens meet only in a plain softmax attention. Each is tested against an uncached loop.
FAMILIES = (
    *("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma3_text"),
    *("phi", "phi3", "olmo2", "granite", "smollm3", "starcoder2"),
)
KNOWN_PACKAGES = ("transformers.", "torch.nn.", "peft.")
ATTENTION = "pencil_flat"
SEGMENT_TOKENS = 64  # Long reads are cut up so that threads share them and masks stay small.
PASS_TOKENS = 2048  # Bounds the activations of long prompts.
PACKED_BYTES = 1 << 30  # Packing copies the weights, so a larger model goes without.
PACK_AFTER_PASSES = 4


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

    def __init__(self, model: Any, cache: PencilCache) -> None:
        AttentionInterface.register(ATTENTION, flat_attention)
        self.model, self.cache = model, cache
        self.twin = make_twin(model, ATTENTION, pack=False)
        windows = attention_windows(model.config)
        kinds = getattr(model.config, "layer_types", None) or [*windows] * model.config.num_hidden_layers
        self.windows = [windows[kind] for kind in kinds]
        # A 4D mask is passed through untouched, which saves the model from making one.
        self.unused_mask = torch.empty(0, 0, 0, 0)
        self.packs = can_pack(model.dtype) and sum(weight.nbytes for weight in model.parameters()) <= PACKED_BYTES
        self.count = 0
        self.max_rows = 16
        self.pass_cost, self.row_cost = 32.0, 2.0

    def running(self) -> AbstractContextManager[Any]:
        return torch.inference_mode()

    def __call__(self, rows: list[Row], drafts: list[list[int]]) -> torch.Tensor:
        """Logits after each context and each token of its draft: `[sum(1 + len(draft)), vocabulary]`."""
        if self.packs and self.count == PACK_AFTER_PASSES:
            self.twin = make_twin(self.model, ATTENTION, pack=True)
        self.count += 1

        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        segments: list[Segment] = []
        logits = []
        for slot, (row, draft) in enumerate(zip(rows, drafts, strict=True)):
            read = row.context[row.cached :] + draft
            for offset in range(0, len(read), SEGMENT_TOKENS):
                if len(tokens) >= PASS_TOKENS:
                    logits.append(self._forward(tokens, positions, wanted, segments))
                    tokens, positions, wanted, segments = [], [], [], []
                piece, start, first = read[offset : offset + SEGMENT_TOKENS], row.cached + offset, len(tokens)
                segments.append(Segment(slot, start, first, len(piece)))
                tokens += piece
                positions += range(start, start + len(piece))
                wanted += range(first + max(len(row.context) - 1 - start, 0), len(tokens))
        logits.append(self._forward(tokens, positions, wanted, segments))
        return torch.cat(logits) if len(logits) > 1 else logits[0]

    def _forward(self, tokens: list[int], positions: list[int], wanted: list[int], segments: list[Segment]) -> Any:
        # oneDNN generates code for each number of tokens that it meets, so there should be few such numbers.
        padding = [0] * (_round_up(len(tokens)) - len(tokens))
        inputs = torch.from_numpy(np.array([[tokens + padding], [positions + padding]], dtype=np.int64))
        keep = 0
        if 2 * len(wanted) < len(tokens):
            keep = torch.from_numpy(np.array(wanted + [0] * (_round_up(len(wanted)) - len(wanted)), dtype=np.int64))
        logits = self.twin(
            input_ids=inputs[0],
            position_ids=inputs[1],
            attention_mask=self.unused_mask,
            use_cache=False,
            logits_to_keep=keep,
            return_dict=True,
            pencil_attention=FlatAttention(self.cache, self.windows, segments),
        ).logits[0]
        if isinstance(keep, int) and len(wanted) < len(tokens):
            return logits.index_select(0, torch.from_numpy(np.array(wanted, dtype=np.int64)))
        return logits[: len(wanted)]


def _round_up(count: int) -> int:
    """To one of eight sizes between each power of two and the next."""
    step = 1 << max(count.bit_length() - 4, 0)
    return -(-count // step) * step
