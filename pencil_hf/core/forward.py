"""One flat forward pass: through the model's twin, on packed weights and from a tape once those are worth having."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface

from .attention import FlatAttention, flat_attention
from .cache import PencilCache, round_up
from .reads import Segment
from .support import layer_window
from .tape import Tape, player
from .twin import has_hooks, make_twin

ATTENTION = "pencil_flat"
UNUSED_MASK = torch.empty(0, 0, 0, 0)  # A 4D mask is passed through, which saves the model from making one.
PACKED_BYTES = 1 << 31  # Packing copies the weights, so a larger model goes without.
BLOCK = 4  # oneDNN builds a kernel for each shape, so tokens come in multiples of this.


@dataclass
class FlatBatch:
    """Segments of rows, end to end. `wanted` has the indices of the tokens whose logits are needed."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    wanted: list[int] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)

    def add(self, slot: int, start: int, tokens: list[int], first_wanted: int) -> None:
        self.wanted += range(len(self.tokens) + first_wanted, len(self.tokens) + len(tokens))
        self.tokens += tokens
        self.positions += range(start, start + len(tokens))
        self.segments.append(Segment(slot, start, len(tokens)))

    def pad(self, count: int) -> None:
        """Lengthens the last segment. The spare tokens land past its row's length, where no real token looks."""
        if count:
            slot, start, tokens = self.segments[-1]
            self.segments[-1] = Segment(slot, start, tokens + count)
            self.tokens += [0] * count
            self.positions += [0] * count

    def tensors(self) -> list[torch.Tensor]:
        inputs = np.array([[self.tokens], [self.positions]], dtype=np.int64)
        return list(map(torch.from_numpy, (*inputs, np.array(self.wanted, dtype=np.int64))))


class FlatForward:
    """From a `FlatBatch` to its wanted logits."""

    def __init__(self, model: Any, cache: PencilCache) -> None:
        AttentionInterface.register(ATTENTION, flat_attention)
        windows = [layer_window(model.config, layer) for layer in range(model.config.num_hidden_layers)]
        self.model, self.attention = model, FlatAttention(cache, windows, model.dtype)
        self.twin = make_twin(model, ATTENTION, packed=False)
        self.is_prepared = self.is_recording = False
        self.first_tape: Tape | None = None
        self.play: Callable[..., torch.Tensor] | None = None

    def prepare(self) -> None:
        """Packs the weights and starts recording, neither of which a short run would earn back."""
        self.is_prepared, self.is_recording = True, not any(map(has_hooks, self.model.modules()))
        if sum(weight.nbytes for weight in self.model.parameters()) <= PACKED_BYTES:
            self.twin = make_twin(self.model, ATTENTION, packed=True)

    def __call__(self, batch: FlatBatch) -> torch.Tensor:
        count = len(batch.tokens)
        if count > 2 or self.is_recording:
            batch.pad(round_up(count, BLOCK) - count)
        if self.is_recording:
            return self._record(batch)
        self.attention.plan.start(batch.segments)
        return self.play(len(batch.tokens), *batch.tensors()) if self.play else self._forward(*batch.tensors())

    def _record(self, batch: FlatBatch) -> torch.Tensor:
        """The two tapes get counts of tokens and of logits that all differ, so that none is taken for another."""
        first, logits = self.first_tape, len(batch.wanted)
        if first and first.count == len(batch.tokens):
            batch.pad(BLOCK)
        taken = {len(batch.tokens), len(first.output)} if first else {len(batch.tokens)}
        while len(batch.wanted) in taken:
            batch.wanted.append(0)
        self.attention.plan.start(batch.segments)
        tape = Tape(self._forward, len(batch.tokens), batch.tensors())
        if first:
            self.play, self.first_tape, self.is_recording = player(first, tape), None, False
        else:
            self.first_tape = tape
        return tape.output[:logits]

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
