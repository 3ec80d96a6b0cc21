"""One request: its settings, its live context, its counts and why it stopped."""

import copy
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Any

import torch

from .rule import DEFAULT_BUDGET, Markers, Reduction, find_reduction, reduce


@dataclass(frozen=True, eq=False)
class SamplingParams:
    """How a sequence's tokens are chosen, when it stops and what it keeps. Many sequences may share one.

    Attributes:
        processors: Logits processors, in order. Temperature, top-k and the like are among them.
        criteria: Stopping criteria. Both kinds see one live context at a time.
        stop_loops: Stop when a live context recurs. Right only if the context alone decides the next token.
        deadline: The `time.monotonic()` at which to stop.
    """

    max_new_tokens: int = DEFAULT_BUDGET
    min_new_tokens: int = 0
    eos_token_ids: frozenset[int] = frozenset()
    do_sample: bool = False
    processors: tuple[Callable[[torch.Tensor, torch.Tensor], torch.Tensor], ...] = ()
    criteria: tuple[Callable[[torch.Tensor, Any], Any], ...] = ()
    allow_unmatched_return: bool = False
    stop_loops: bool = False
    deadline: float = inf
    speculate: bool = True
    output_trace: bool = False
    output_scores: bool = False
    output_logits: bool = False


class Sequence:
    """Applies the rule to a prompt, and then to each token as it arrives.

    Attributes:
        context: The live context. Any engine can go on from it.
        stop_reason: `None` while it runs. `PencilOutput` lists the reasons; an engine adds "abort" and "error".
    """

    def __init__(
        self, prompt: list[int], markers: Markers, params: SamplingParams, max_context: float = inf, seed: int = 0
    ) -> None:
        self.markers, self.params, self.max_context, self.seed = markers, params, max_context, seed
        self.context = reduce(prompt, markers)
        self.given = len(self.context)  # context[:given] is what is left of the prompt
        self.cached = 0  # the runner has read context[:cached]
        self.blocks: list[int] = []  # of the key-value cache
        self.closes = find_reduction(self.context, markers)  # what a [RETURN] would erase now
        self.generated_tokens = self.reductions = self._peak = 0
        self.stop_reason: str | None = None
        self.error: Exception | None = None
        self.timed_out = False
        self.trace: list[int] | None = [] if params.output_trace else None
        self.scores: list[torch.Tensor] = []
        self.logits: list[torch.Tensor] = []
        self._closers: list[int] = []
        self._hashes: deque[int] = deque(maxlen=64)

    # Sequences move at their own pace, so each needs its own step counters. Lists and dicts stay shared.
    @cached_property
    def processors(self) -> list[Any]:
        return list(map(copy.copy, self.params.processors))

    @cached_property
    def criteria(self) -> list[Any]:
        return list(map(copy.copy, self.params.criteria))

    @property
    def peak_context(self) -> int:
        return max(self._peak, len(self.context))

    @property
    def survivors(self) -> list[int]:
        """The generated tokens that are still in the context."""
        return self.context[self.given :]

    @property
    def completion(self) -> list[int]:
        """The survivors, after the markers that closed the prompt's calls: with the prompt, it reduces to `context`."""
        return self._closers + self.survivors

    @property
    def is_in_call(self) -> bool:
        return self.markers.call in self.context

    @property
    def room(self) -> int:
        """The longest draft that the model can read and after which the budget allows one more token."""
        return int(min(self.max_context - len(self.context), self.params.max_new_tokens - self.generated_tokens - 1))

    def unmatched_returns(self, draft: list[int]) -> int:
        """At how many of the places before, within and after `draft` a `[RETURN]` is forbidden. They come first."""
        if self.closes or self.params.allow_unmatched_return:
            return 0
        seps = (count for count, token in enumerate(draft, 1) if token == self.markers.sep)
        return next((n for n in seps if find_reduction(self.context + draft[:n], self.markers)), len(draft) + 1)

    def append(self, token: int) -> Reduction | None:
        """Takes a token that was chosen after a pass over the whole context. Returns what it erased."""
        context, params, reduction = self.context, self.params, None
        self.cached = len(context)
        self.generated_tokens += 1
        if self.trace is not None:
            self.trace.append(token)
        if token == self.markers.ret and (reduction := self.closes):
            self._reduce(reduction)
        else:
            context.append(token)
            if token == self.markers.sep:
                self.closes = find_reduction(context, self.markers)

        if token in params.eos_token_ids:
            self.stop_reason = "end"
        elif not context:
            self.stop_reason = "empty"
        elif len(context) > self.max_context:
            self.stop_reason = "context"
        elif reduction and params.stop_loops and self.generated_tokens >= params.min_new_tokens and self._recurs():
            self.stop_reason = "loop"
        elif self.generated_tokens >= params.max_new_tokens:
            self.stop_reason = "budget"
        return reduction

    def fail(self, error: Exception) -> None:
        self.stop_reason, self.error = "error", error

    def _reduce(self, reduction: Reduction) -> None:
        self._peak = max(self._peak, len(self.context) + 1)
        self.reductions += 1
        reduction.apply(self.context)
        if reduction.call < self.given:
            self._closers += [self.markers.ret] if reduction.sep < self.given else [self.markers.sep, self.markers.ret]
            self.given = max(self.given - reduction.erased, reduction.call)
        self.closes = find_reduction(self.context, self.markers)
        # C keeps its keys and values and A is read again. With no A, C's last token is read again for its logits.
        self.cached = max(min(reduction.call, len(self.context) - 1), 0)

    def _recurs(self) -> bool:
        """Nivasch's algorithm: a stack of rising hashes finds a cycle in its second turn, however late it starts."""
        now, hashes = hash(tuple(self.context)), self._hashes
        while hashes and hashes[-1] > now:
            hashes.pop()
        if hashes and hashes[-1] == now:
            return True
        hashes.append(now)
        return False


def new_sequence(
    model: Any, prompt: list[int], params: SamplingParams, max_context: float, seed: int | None = None
) -> Sequence:
    """Checks a prompt of token ids. Without a seed, a sample draws one from PyTorch's generator."""
    vocabulary = model.get_input_embeddings().weight.shape[0]
    if not all(type(token) is int and 0 <= token < vocabulary for token in prompt):
        raise ValueError(f"A prompt is a list of token ids from 0 to {vocabulary - 1:,}.")
    if seed is None:
        seed = int(torch.randint(1 << 62, ())) if params.do_sample else 0
    seed = random.Random(seed).getrandbits(64)  # so that the streams of neighbouring seeds do not overlap
    sequence = Sequence(prompt, Markers.from_config(model.config), params, max_context, seed)
    if not 0 < (length := len(sequence.context)) <= max_context:
        raise ValueError(f"The prompt has {length} tokens once reduced, and this model reads 1 to {max_context}.")
    return sequence
