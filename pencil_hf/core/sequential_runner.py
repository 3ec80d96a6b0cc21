"""The exact route for models that cannot forget by mask: recurrent layers, ALiBi, chunks, dynamic RoPE."""

import sys
from typing import Any

import torch
from torch import Tensor

from .architecture import OWN_POSITIONS, reset_rope, rope_length
from .forward import CACHE_NAMES
from .kv_cache import KVCache
from .runner import ModelRunner
from .sequence import Chunk, Sequence

# A step from their cache does not equal a pass over the whole context, so every token gets one of those.
UNCACHED = {"dory", "moshi", "openai-gpt", "recurrent_gemma", "xlm", "xlnet", "xlstm"}


class SequentialRunner(ModelRunner):
    """Runs one sequence at a time on the model's stock cache, and reads the context afresh after a reduction."""

    max_prefill_tokens = sys.maxsize
    max_num_seqs = 8  # Each holds a state, and gains nothing from company.
    speculates = False  # A state cannot be cut back after a miss.

    def __init__(self, model: Any, cache: KVCache) -> None:
        super().__init__(model, cache)
        names = [name for name in CACHE_NAMES if name in self.parameters]
        self.cache_name = names[0] if names and model.config.model_type not in UNCACHED else None
        self.rope_length = rope_length(model.config) or (lambda length: 0)
        self.states: dict[Sequence, tuple[int, Any]] = {}  # a stock cache, and how many tokens it holds

    def run(self, chunks: list[Chunk]) -> Tensor:
        with self.evaluating():
            return torch.cat([self.next_logits(chunk.sequence) for chunk in chunks])

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        self.states.pop(sequence, None)

    def next_logits(self, sequence: Sequence) -> Tensor:
        # Stock caches promise no more than the stock `generate` asks of them: a first pass, then single tokens.
        length, end = self.states.get(sequence, (0, None))[0], len(sequence.context)
        if not (length == sequence.cached == end - 1 and self.rope_length(length) == self.rope_length(end)):
            self.states.pop(sequence, None)
        return self.read(sequence, end)

    def read(self, sequence: Sequence, stop: int) -> Tensor:
        """Moves the sequence's state on to `stop`, and returns the logits there."""
        start, cache = self.states.pop(sequence, (0, None))
        reset_rope(self.model)
        inputs = self.settings | ({"logits_to_keep": 1} if "logits_to_keep" in self.parameters else {})
        if "position_ids" in self.parameters and self.model.config.model_type not in OWN_POSITIONS:
            inputs["position_ids"] = torch.arange(start, stop, device=self.device)[None]
        inputs |= {self.cache_name: cache, "use_cache": True} if self.cache_name else {"use_cache": False}
        output = self.model(input_ids=torch.tensor([sequence.context[start:stop]], device=self.device), **inputs)
        if self.cache_name and (caches := [output[name] for name in CACHE_NAMES if name in output]):
            self.states[sequence] = stop, caches[0]
        return output.logits[0, -1:]
