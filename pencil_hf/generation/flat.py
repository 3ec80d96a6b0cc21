"""Forward passes without padding, for the common model families on a CPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface

from .attention import FlatAttention, flat_attention
from .cache import PencilCache, round_up
from .drafts import Costs
from .reads import SEGMENT_TOKENS, Segment
from .row import Row
from .support import layer_window
from .tape import Tape, player
from .twin import has_hooks, make_twin

# In these, tokens meet only in a plain softmax attention. Each is tested against an uncached loop.
FAMILIES = (
    *("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3", "gemma", "gemma3_text"),
    *("phi", "phi3", "olmo2", "granite", "smollm3", "starcoder2"),
)
KNOWN_PACKAGES = ("transformers.", "torch.nn.", "peft.")
ATTENTION = "pencil_flat"
UNUSED_MASK = torch.empty(0, 0, 0, 0)  # A 4D mask is passed through, which saves the model from making one.
PASS_TOKENS = 1024  # Bounds the activations of long prompts.
DRAFTED_PASS_TOKENS = 128  # Enough for the matrix products to run at full speed.
PACKED_BYTES = 1 << 31  # Packing copies the weights, so a larger model goes without.
WARM_UP = 256  # Packing and recording wait until the run has cost this many tokens' work,
REPAID_AFTER = 32  # and need room for this many more tokens in a row to repay them.
BLOCK = 4  # oneDNN builds a kernel for each shape, so tokens come in multiples of this.
COSTS = Costs(of_pass=24, of_row=4, first_chance=0.35)
LONE_COSTS = Costs(of_pass=24, of_row=4, block=BLOCK)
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
        AttentionInterface.register(ATTENTION, flat_attention)
        self.model, self.cache = model, cache
        windows = [layer_window(model.config, layer) for layer in range(model.config.num_hidden_layers)]
        self.attention = FlatAttention(cache, windows, model.dtype)
        self.twin = make_twin(model, ATTENTION, packed=False)
        self.work, self.is_prepared = 0.0, False
        self.is_recording = False
        self.first_tape: Tape | None = None
        self.play: Callable[..., torch.Tensor] | None = None

    def costs(self, rows: int) -> Costs:
        if rows == 1:
            return LONE_COSTS
        return COSTS if self.attention.dtype.itemsize > 2 else HALF_PRECISION_COSTS

    def running(self) -> AbstractContextManager[Any]:
        return torch.inference_mode()

    def has_room(self, rows: list[Row], tokens_per_row: float) -> bool:
        """Whether another row should join. A few with drafts fill a pass, and more crowd the processor's cache."""
        tokens = sum(max(len(row.context) - row.cached, tokens_per_row) for row in rows)
        return len(rows) < self.max_rows and tokens < (DRAFTED_PASS_TOKENS if tokens_per_row > 1 else PASS_TOKENS)

    def __call__(self, rows: list[Row], drafts: list[list[int]]) -> torch.Tensor:
        """Logits after each context and each token of its draft: `[sum(1 + len(draft)), vocabulary]`."""
        if not self.is_prepared:
            self.work += COSTS.of_pass + sum(len(row.context) - row.cached for row in rows) + sum(map(len, drafts))
            if self.work >= WARM_UP and max(row.room for row in rows) >= REPAID_AFTER:
                self._prepare()
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        segments: list[Segment] = []
        logits, block = [], self.costs(len(rows)).block
        for slot, (row, draft) in enumerate(zip(rows, drafts, strict=True)):
            read = row.context[row.cached :] + draft
            for offset in range(0, len(read), SEGMENT_TOKENS):
                if len(tokens) >= PASS_TOKENS:
                    logits.append(self._run(tokens, positions, wanted, segments))
                    tokens, positions, wanted, segments = [], [], [], []
                piece, start, first = read[offset : offset + SEGMENT_TOKENS], row.cached + offset, len(tokens)
                tokens += piece
                positions += range(start, start + len(piece))
                wanted += range(first + max(len(row.context) - 1 - start, 0), len(tokens))
                spare = [0] * (-len(piece) % block if len(piece) > 1 else 0)
                tokens += spare
                positions += spare
                segments.append(Segment(slot, start, len(tokens) - first))
        logits.append(self._run(tokens, positions, wanted, segments))
        return torch.cat(logits) if len(logits) > 1 else logits[0]

    def _prepare(self) -> None:
        """Packs the weights and allows a tape, neither of which a short run would earn back."""
        self.is_prepared = True
        if sum(weight.nbytes for weight in self.model.parameters()) <= PACKED_BYTES:
            self.twin = make_twin(self.model, ATTENTION, packed=True)
        if not any(map(has_hooks, self.model.modules())):
            self.is_recording = True

    def _run(self, tokens: list[int], positions: list[int], wanted: list[int], segments: list[Segment]) -> torch.Tensor:
        size = round_up(len(tokens), BLOCK if len(tokens) > 2 or self.is_recording else 1)
        if self.first_tape and self.first_tape.count == size:
            size += BLOCK
        # Spare tokens land past the last row's length, where no real token looks.
        spare = [0] * (size - len(tokens))
        slot, start, count = segments[-1]
        self.attention.plan.start([*segments[:-1], Segment(slot, start, count + len(spare))])
        numbers = np.array(tokens + spare + positions + spare + wanted, dtype=np.int64)
        inputs = [
            torch.from_numpy(part)
            for part in (numbers[None, :size], numbers[None, size : 2 * size], numbers[2 * size :])
        ]
        if self.play:
            return self.play(size, *inputs)
        return self._record(size, inputs) if self.is_recording else self._forward(*inputs)

    def _record(self, size: int, inputs: list[torch.Tensor]) -> torch.Tensor:
        first, tape = self.first_tape, Tape(self._forward, size, inputs)
        if first:
            self.play, self.first_tape, self.is_recording = player(first, tape), None, False
        else:
            self.first_tape = tape
        return tape.output

    def _forward(self, input_ids: torch.Tensor, position_ids: torch.Tensor, wanted: torch.Tensor) -> torch.Tensor:
        return self.twin(
            input_ids=input_ids,
            position_ids=position_ids,
            attention_mask=UNUSED_MASK,
            use_cache=False,
            logits_to_keep=wanted,
            return_dict=True,
            pencil_attention=self.attention,
        ).logits[0]
