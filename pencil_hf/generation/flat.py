"""Forward passes without padding, for the common model families on a CPU."""

from collections import Counter
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface

from .attention import FlatAttention, Segment, flat_attention
from .cache import PencilCache
from .drafts import Costs
from .row import Row
from .support import attention_windows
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
SEGMENT_TOKENS = 64  # Long reads are cut up so that threads share them and masks stay small.
PASS_TOKENS = 1024  # Bounds the activations of long prompts.
TAPED_STATES = 1 << 17  # Tokens x width x layers. A tape keeps all activations, and a larger pass gains little by it.
REPAID_AFTER = 32  # Nothing is recorded unless the budget leaves this many tokens to repay it.
TAPED_AFTER = 4  # Recording costs several passes, so it waits until a size has come up this often.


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
        config = model.config
        self.model, self.cache = model, cache
        windows = attention_windows(config)
        kinds = getattr(config, "layer_types", None) or [*windows] * config.num_hidden_layers
        self.attention = FlatAttention(cache, [windows[kind] for kind in kinds])
        self.twin = make_twin(model, ATTENTION)

        is_watched = any(map(has_hooks, model.modules()))
        self.longest_tape = 0 if is_watched else TAPED_STATES // (config.hidden_size * config.num_hidden_layers)
        self.tapes: dict[int, tuple[Tape, np.ndarray, torch.Tensor]] = {}
        self.sizes_seen: Counter[int] = Counter()
        self.max_rows = 64
        self.costs = Costs(of_pass=24, of_row=2, first_chance=0.35)

    def running(self) -> AbstractContextManager[Any]:
        return torch.inference_mode()

    def __call__(self, rows: list[Row], drafts: list[list[int]]) -> torch.Tensor:
        """Logits after each context and each token of its draft: `[sum(1 + len(draft)), vocabulary]`."""
        self.can_prepare = sum([row.limits.budget - row.generated for row in rows]) >= REPAID_AFTER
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
                segments.append((slot, start, first, len(piece)))
                tokens += piece
                positions += range(start, start + len(piece))
                wanted += range(first + max(len(row.context) - 1 - start, 0), len(tokens))
        logits.append(self._run(tokens, positions, wanted, segments))
        return torch.cat(logits) if len(logits) > 1 else logits[0]

    def _run(self, tokens: list[int], positions: list[int], wanted: list[int], segments: list[Segment]) -> torch.Tensor:
        self.attention.plan(segments)
        keep = torch.from_numpy(np.array(wanted, dtype=np.int64))
        size = _round_up(len(tokens), self.costs.block)
        if size <= self.longest_tape:
            self.sizes_seen[size] += 1
            if size in self.tapes or (self.sizes_seen[size] >= TAPED_AFTER and self.can_prepare):
                return self._play(size, tokens, positions).index_select(0, keep)
        return self._forward(np.array([[tokens], [positions]], dtype=np.int64), keep)

    def _play(self, size: int, tokens: list[int], positions: list[int]) -> torch.Tensor:
        """Plays the tape for `size` tokens, or records it. Tokens left over from before belong to no segment."""
        if size in self.tapes:
            tape, inputs, logits = self.tapes[size]
            inputs[:, 0, : len(tokens)] = tokens, positions
            tape.play()
            return logits

        inputs = np.zeros((2, 1, size), dtype=np.int64)
        inputs[:, 0, : len(tokens)] = tokens, positions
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


def _round_up(count: int, block: int) -> int:
    """To whole blocks, and to one of eight sizes between powers of two, so that few tapes serve."""
    step = max(1 << count.bit_length() >> 4, block)
    return -(-count // step) * step
