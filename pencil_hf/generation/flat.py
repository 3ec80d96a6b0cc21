"""Forward passes without padding, for the common model families on a CPU."""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface

from .attention import SEGMENT_TOKENS, FlatAttention, Segment, flat_attention
from .cache import PencilCache, round_up
from .drafts import Costs
from .row import Row
from .support import layer_window
from .tape import Tape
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
PACKED_BYTES = 1 << 31  # Packing copies the weights, so a larger model goes without.
TAPED_STATES = 1 << 17  # A tape keeps all activations, and a pass with more than these gains little by it.
WARM_UP = 256  # Packing and recording wait until the run has cost this many tokens' work,
REPAID_AFTER = 32  # and need room for this many more tokens in a row to repay them.
COSTS = Costs(of_pass=24, of_row=4, block=4, first_chance=0.35)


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

    max_rows, costs = 64, COSTS

    def __init__(self, model: Any, cache: PencilCache) -> None:
        AttentionInterface.register(ATTENTION, flat_attention)
        self.model, self.cache = model, cache
        windows = [layer_window(model.config, layer) for layer in range(model.config.num_hidden_layers)]
        self.attention = FlatAttention(cache, windows)
        self.twin = make_twin(model, ATTENTION, packed=False)
        self.work, self.is_prepared = 0.0, False
        self.longest_tape = 0
        self.tapes: dict[int, tuple[Tape, np.ndarray, torch.Tensor]] = {}
        self.sizes_seen: set[int] = set()

    def running(self) -> AbstractContextManager[Any]:
        return torch.inference_mode()

    def __call__(self, rows: list[Row], drafts: list[list[int]]) -> torch.Tensor:
        """Logits after each context and each token of its draft: `[sum(1 + len(draft)), vocabulary]`."""
        if not self.is_prepared and self.work >= WARM_UP and max(row.room for row in rows) >= REPAID_AFTER:
            self._prepare()
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        segments: list[Segment] = []
        logits = []
        for slot, (row, draft) in enumerate(zip(rows, drafts, strict=True)):
            read = row.context[row.cached :] + draft
            for offset in range(0, len(read), SEGMENT_TOKENS):
                if len(tokens) >= PASS_TOKENS:
                    logits.append(self._run(tokens, positions, wanted, segments))
                    tokens, positions, wanted, segments = [], [], [], []
                piece, start, first = read[offset : offset + SEGMENT_TOKENS], row.cached + offset, len(tokens)
                segments.append(Segment(slot, start, len(piece)))
                tokens += piece
                positions += range(start, start + len(piece))
                wanted += range(first + max(len(row.context) - 1 - start, 0), len(tokens))
        logits.append(self._run(tokens, positions, wanted, segments))
        return torch.cat(logits) if len(logits) > 1 else logits[0]

    def _prepare(self) -> None:
        """Packs the weights and allows tapes, neither of which a short run would earn back."""
        model, config = self.model, self.model.config
        self.is_prepared = True
        if sum(weight.nbytes for weight in model.parameters()) <= PACKED_BYTES:
            self.twin = make_twin(model, ATTENTION, packed=True)
        if not any(map(has_hooks, model.modules())):
            states = config.hidden_size * config.num_hidden_layers + config.vocab_size // 16  # for each token
            self.longest_tape = TAPED_STATES // states

    def _run(self, tokens: list[int], positions: list[int], wanted: list[int], segments: list[Segment]) -> torch.Tensor:
        self.work += COSTS.of_pass + len(tokens)
        # Spare tokens land past the last row's length, where no real token looks.
        size = round_up(len(tokens), COSTS.block if len(tokens) > 2 else 1)
        spare = [0] * (size - len(tokens))
        segments[-1] = segments[-1]._replace(tokens=segments[-1].tokens + len(spare))
        self.attention.plan(segments)
        inputs = np.array([[tokens + spare], [positions + spare]], dtype=np.int64)
        keep = torch.from_numpy(np.array(wanted, dtype=np.int64))
        if size <= self.longest_tape:
            if size in self.sizes_seen:  # Recording costs several passes, so it waits for a size to come up again.
                return self._play(size, inputs).index_select(0, keep)
            self.sizes_seen.add(size)
        return self._forward(inputs, keep)

    def _play(self, size: int, inputs: np.ndarray) -> torch.Tensor:
        """Plays the tape for `size` tokens, or records it."""
        if size in self.tapes:
            tape, taped_inputs, logits = self.tapes[size]
            taped_inputs[:] = inputs
            tape.play()
            return logits

        with Tape() as tape:
            logits = self._forward(inputs, keep=0)
        self.tapes[size] = tape, inputs, logits
        if not tape.is_playable:
            self.longest_tape = 0
        return logits

    def _forward(self, inputs: np.ndarray, keep: torch.Tensor | int) -> torch.Tensor:
        input_ids, position_ids = map(torch.from_numpy, inputs)
        return self.twin(
            input_ids=input_ids,
            position_ids=position_ids,
            attention_mask=UNUSED_MASK,
            use_cache=False,
            logits_to_keep=keep,
            return_dict=True,
            pencil_attention=self.attention,
        ).logits[0]
