"""The plain way to run any causal LM under the rule: one sequence at a time, on the model's stock cache."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .architecture import OWN_POSITIONS, forward_parameters, reset_rope, rope_length
from .forward import CACHE_NAMES, stock_forward
from .sequence import Sequence

# A step from their cache does not equal a pass over the whole context, so every token gets one of those.
UNCACHED = {"dory", "moshi", "openai-gpt", "recurrent_gemma", "xlm", "xlnet", "xlstm"}

_lock = threading.Lock()
_users: WeakKeyDictionary[Any, tuple[int, ExitStack]] = WeakKeyDictionary()


class ModelRunner:
    """What every runner needs to call a model as the stock one, without dropout, and to leave it as it was."""

    def __init__(self, model: Any) -> None:
        self.model, self.device, self.parameters = model, model.device, forward_parameters(model)
        ModelRunner.refresh(self)

    def refresh(self) -> None:
        """Called before a new request runs, since the model may have changed."""
        self.modules, config = list(self.model.modules()), self.model.config.get_text_config(decoder=True)
        # A config that was used in training may ask for these, and a router's loss cannot read our masks.
        extras = ("output_router_logits", "output_hidden_states", "output_attentions")
        self.settings: dict[str, Any] = {name: False for name in extras if getattr(config, name, False)}
        self.settings["return_dict"] = True

    def prepare(self, changes: ExitStack) -> None:
        """Readies the model for a pass, and notes in `changes` how to undo that."""
        for module in filter(attrgetter("training"), self.modules):
            module.training = False
            changes.callback(setattr, module, "training", True)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Holds the model ready. Of several threads, the last to leave puts it back."""
        with _lock:
            users, changes = _users.get(self.model) or (0, ExitStack())
            _users[self.model] = users + 1, changes
            self.prepare(changes)
        try:
            with stock_forward():
                yield
        finally:
            with _lock:
                if users := _users.pop(self.model)[0] - 1:
                    _users[self.model] = users, changes
                else:
                    changes.close()


class SequentialRunner(ModelRunner):
    """Reads the context afresh after a reduction, as not every kind of cache can be cut back."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        names = [name for name in CACHE_NAMES if name in self.parameters]
        self.cache_name = names[0] if names and model.config.model_type not in UNCACHED else None
        self.rope_length = rope_length(model.config) or (lambda length: 0)
        self.states: dict[Sequence, tuple[int, Any]] = {}  # a stock cache, and how many tokens it holds

    def release(self, sequence: Sequence) -> None:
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
        with self.evaluating():
            output = self.model(input_ids=torch.tensor([sequence.context[start:stop]], device=self.device), **inputs)
        if self.cache_name and (caches := [output[name] for name in CACHE_NAMES if name in output]):
            self.states[sequence] = stop, caches[0]
        return output.logits[0, -1:]
