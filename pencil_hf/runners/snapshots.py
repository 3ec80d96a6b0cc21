"""The runner for models that cannot forget by mask: recurrent layers, ALiBi, chunks, dynamic RoPE."""

import copy
import sys
from typing import Any

import torch
from torch import Tensor

from ..core.architecture import rope_length
from ..core.runner import SequentialRunner
from ..core.sequence import Sequence
from .batch import Chunk
from .kv_cache import KVCache

MAX_SNAPSHOTS = 8
STEP_COST = 16  # A pass over one token costs about as much as this many more in a long pass.


class SnapshotRunner(SequentialRunner):
    """After a reduction, goes on from a copy of the state from before the `[CALL]`, unless afresh is quicker."""

    max_batch_tokens = 2048
    max_prefill_tokens = sys.maxsize
    max_num_seqs = 8  # Each holds a state, and gains nothing from company.
    speculates = False  # A state cannot be cut back after a miss.

    def __init__(self, model: Any, cache: KVCache) -> None:
        super().__init__(model)
        self.cache = cache  # only for its budget
        self.has_fixed_rope = not rope_length(model.config)
        self.snapshots: dict[Sequence, list[tuple[int, Any]]] = {}  # shortest first, and never written to

    def run(self, chunks: list[Chunk]) -> Tensor:
        next_logits = self.next_logits if self.has_fixed_rope else super().next_logits
        return torch.cat([next_logits(chunk.sequence) for chunk in chunks])

    def fork(self, source: Sequence, target: Sequence) -> None:
        self.snapshots[target] = [each for each in self.snapshots.get(source, []) if each[0] <= target.cached][-1:]

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        self.cache.resize(sequence, 0)
        self.snapshots.pop(sequence, None)

    def next_logits(self, sequence: Sequence) -> Tensor:
        context, snapshots = sequence.context, self.snapshots.setdefault(sequence, [])
        end, is_prompt = len(context), not sequence.generated_tokens
        snapshots[:] = [each for each in snapshots if each[0] <= sequence.cached]
        if self.states.get(sequence, (-1,))[0] != sequence.cached:
            self.states.pop(sequence, None)
            if snapshots and (end - snapshots[-1][0] - 1) * STEP_COST <= end:
                self.states[sequence] = copy.deepcopy(snapshots[-1])
        if sequence not in self.states and self.cache_name and is_prompt and end > 1:
            self.read(sequence, end - 1)  # so that other samples of the prompt can go on from there
        if sequence not in self.states:
            return self.read(sequence, end)
        for length in range(self.states[sequence][0], end):
            is_branch = context[length] == sequence.markers.call or (is_prompt and length == end - 1)
            if is_branch and not (snapshots and snapshots[-1][0] >= length) and self._has_room(length):
                snapshots[:] = [*snapshots[1 - MAX_SNAPSHOTS :], copy.deepcopy(self.states[sequence])]
            logits = self.read(sequence, length + 1)
        return logits

    def _has_room(self, length: int) -> bool:
        """A snapshot holds the keys and values of any attention layers too, so it counts against the budget."""
        states = [*self.states.values(), *(each for kept in self.snapshots.values() for each in kept)]
        return length + sum(held for held, _ in states) <= self.cache.max_tokens
