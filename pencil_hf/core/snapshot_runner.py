"""The exact route for models that cannot forget by mask: recurrent and convolution layers, ALiBi, chunks, LongRoPE."""

import copy
import sys
from typing import Any

import torch
from torch import Tensor

from .architecture import OWN_POSITIONS, rope_switch
from .forward import CACHE_NAMES
from .kv_cache import KVCache
from .runner import ModelRunner
from .sequence import Chunk, Sequence

MAX_SNAPSHOTS = 8
# A pass over one token costs about as much as this many more in a long pass.
STEP_COST = 16
# A step from their cache does not equal a pass over the whole context, so every token gets one of those.
UNCACHED = {"dory", "moshi", "openai-gpt", "recurrent_gemma", "xlm", "xlnet", "xlstm"}


class SnapshotRunner(ModelRunner):
    """Runs one sequence at a time on the model's stock cache, which it copies before each `[CALL]` is read.

    After a reduction it goes on from the latest copy that is still valid, or reads the context afresh.
    """

    max_prefill_tokens = sys.maxsize
    speculates = False  # A state cannot be cut back after a miss.

    def __init__(self, model: Any, cache: KVCache) -> None:
        super().__init__(model, cache)
        cache.block_bytes *= 1 + MAX_SNAPSHOTS
        names = [name for name in CACHE_NAMES if name in self.parameters]
        self.cache_name = names[0] if names and model.config.model_type not in UNCACHED else None
        self.switch = rope_switch(model.config) or sys.maxsize
        # For each sequence, caches by the length that they hold, shortest first. Only the last one is ever written to.
        self.states: dict[Sequence, list[tuple[int, Any]]] = {}

    def run(self, chunks: list[Chunk]) -> Tensor:
        with self.evaluating():
            return torch.cat([self._run(chunk.sequence) for chunk in chunks])

    def fork(self, source: Sequence, target: Sequence) -> None:
        valid = [state for state in self.states.get(source, []) if state[0] <= target.cached]
        self.states[target] = copy.deepcopy(valid[-1:])

    def release(self, sequence: Sequence) -> None:
        super().release(sequence)
        self.states.pop(sequence, None)

    def _run(self, sequence: Sequence) -> Tensor:
        context, states = sequence.context, self.states.setdefault(sequence, [])
        if self.cache_name is None:
            return self._forward(context, 0, None)[0]
        is_long = len(context) > self.switch
        if not states or states[-1][0] != sequence.cached or not sequence.generated_tokens:
            states[:] = [each for each in states if each[0] <= sequence.cached and (each[0] > self.switch) == is_long]
            states += copy.deepcopy(states[-1:])
        length, cache = states.pop() if states else (0, None)
        if (len(context) - length - 1) * STEP_COST > len(context) or (length > self.switch) != is_long:
            length, cache, states[:] = 0, None, []
        while length < len(context):
            # Stock caches promise no more than the stock `generate` asks of them: a first pass, then single tokens.
            stop = length + 1 if length else max(len(context) - 1, self.switch + 1 if is_long else 1)
            is_branch = context[length] == sequence.markers.call or not sequence.generated_tokens
            if length and is_branch and not (states and states[-1][0] == length):
                states[:] = [*states[1 - MAX_SNAPSHOTS :], (length, copy.deepcopy(cache))]
            logits, cache = self._forward(context[length:stop], length, cache)
            if cache is None:  # The model has none to give.
                self.cache_name = None
                return self._run(sequence)
            length = stop
        states.append((length, cache))
        return logits

    def _forward(self, tokens: list[int], start: int, cache: Any) -> tuple[Tensor, Any]:
        inputs: dict[str, Any] = {"logits_to_keep": 1} if "logits_to_keep" in self.parameters else {}
        if "position_ids" in self.parameters and self.model.config.model_type not in OWN_POSITIONS:
            inputs["position_ids"] = torch.arange(start, start + len(tokens), device=self.device)[None]
        inputs |= {self.cache_name: cache, "use_cache": True} if self.cache_name else {"use_cache": False}
        output = self.model(input_ids=torch.tensor([tokens], device=self.device), return_dict=True, **inputs)
        return output.logits[0, -1:], next((output[name] for name in CACHE_NAMES if name in output), None)
