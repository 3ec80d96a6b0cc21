"""From logits to tokens. A draft token is kept only when it is the token chosen anyway, so drafts lose nothing."""

import copy
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from transformers import generation

from .logits import PencilLogitsProcessor
from .row import Row
from .rule import Reduction, find_reduction

Processor = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

# These read the scores alone, so one call serves every position of a pass.
CONTEXT_FREE = (
    generation.EpsilonLogitsWarper,
    generation.EtaLogitsWarper,
    generation.InfNanRemoveLogitsProcessor,
    generation.LogitNormalization,
    generation.MinPLogitsWarper,
    generation.SuppressTokensLogitsProcessor,
    generation.TemperatureLogitsWarper,
    generation.TopKLogitsWarper,
    generation.TopPLogitsWarper,
    generation.TypicalLogitsWarper,
)


@dataclass
class Policy:
    """How the caller wants tokens chosen, and who watches."""

    guard: PencilLogitsProcessor
    sample: bool
    processors: list[Processor]
    criteria: list[Any]
    min_new_tokens: int
    rows_per_prompt: int
    keep_scores: bool
    keep_logits: bool
    streamer: Any

    @property
    def is_stepwise(self) -> bool:
        """Whether something has to be called between one token and the next."""
        reads_context = any(type(processor) not in CONTEXT_FREE for processor in self.processors)
        return reads_context or self.keep_scores or self.keep_logits or bool(self.criteria) or self.min_new_tokens > 0

    def pick(self, scores: torch.Tensor) -> list[int]:
        """One token for each row of `scores`."""
        if self.sample:
            return torch.multinomial(scores.softmax(-1), 1)[:, 0].tolist()
        # NumPy's argmax is several times quicker. It has no bfloat16, which a processor may return.
        return (_at_least_float32(scores).numpy(force=True) if scores.is_cpu else scores).argmax(-1).tolist()

    def stream(self, tokens: list[int], reduction: Reduction | None) -> None:
        """Tells the streamer of each token, and of what the last one erased."""
        for token in torch.from_numpy(np.array(tokens, dtype=np.int64)[:, None]).unbind():
            self.streamer.put(token)
        if reduction and hasattr(self.streamer, "erase"):
            self.streamer.erase(reduction.call, reduction.sep + 1)


def _at_least_float32(logits: torch.Tensor) -> torch.Tensor:
    return logits if logits.dtype == torch.float64 else logits.float()


class BulkChooser:
    """Chooses at every position of a pass in one tensor operation."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.plain = not policy.sample and not policy.processors

    def start(self, row: Row) -> None:
        pass

    def advance(self, rows: list[Row], drafts: list[list[int]], logits: torch.Tensor) -> list[list[int]]:
        """Gives each row the confirmed part of its draft and one token more. Returns those tokens."""
        logits = _at_least_float32(logits)
        choices = self.policy.pick(logits) if self.plain else self._process_and_pick(rows, drafts, logits)
        taken, first = [], 0
        for row, draft in zip(rows, drafts, strict=True):
            last = first
            for token in draft:
                # A plain choice may be a forbidden [RETURN]; that ends the draft too, and is put right below.
                if token != choices[last]:
                    break
                last += 1
            row.extend(choices[first:last])
            if self.plain and choices[last] == row.markers.ret and not row.closes:
                choices[last] = int(self.policy.guard.forbid(logits, last)[last].argmax())
            reduction = row.append(choices[last])
            taken.append(choices[first : last + 1])
            if self.policy.streamer is not None:
                self.policy.stream(taken[-1], reduction)
            first += len(draft) + 1
        return taken

    def _process_and_pick(self, rows: list[Row], drafts: list[list[int]], scores: torch.Tensor) -> list[int]:
        unmatched = []
        for row, draft in zip(rows, drafts, strict=True):
            closes = row.closes
            unmatched.append(not closes)
            for count, token in enumerate(draft, 1):
                if token == row.markers.sep and not closes:
                    closes = find_reduction(row.context + draft[:count], row.markers)
                unmatched.append(not closes)
        scores = self.policy.guard.forbid(scores, np.flatnonzero(unmatched).tolist())
        no_context = torch.empty(len(scores), 0, dtype=torch.long)
        for processor in self.policy.processors:
            scores = processor(no_context, scores)
        return self.policy.pick(scores)


@dataclass
class Watch:
    """What the stepwise chooser keeps for one row."""

    processors: list[Processor]
    criteria: list[Any]
    scores: list[torch.Tensor] = field(default_factory=list)
    logits: list[torch.Tensor] = field(default_factory=list)


class StepwiseChooser:
    """Chooses token by token, so that processors and criteria see exactly the contexts that occur."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.watches: dict[int, Watch] = {}
        self._unused = _copies(policy.processors), _copies(policy.criteria)

    def start(self, row: Row) -> None:
        # Rows move at their own pace, so each needs its own step counters. Lists and dicts stay shared.
        processors, criteria = (
            map(_copies, self._unused) if row.index else (self.policy.processors, self.policy.criteria)
        )
        prompt = row.index // self.policy.rows_per_prompt
        self.watches[row.index] = Watch([_for_prompt(processor, prompt) for processor in processors], criteria)

    def advance(self, rows: list[Row], drafts: list[list[int]], logits: torch.Tensor) -> list[list[int]]:
        """Gives each row the confirmed part of its draft and one token more. Returns those tokens."""
        pieces = _at_least_float32(logits).split([len(draft) + 1 for draft in drafts])
        return [self._advance(*each) for each in zip(rows, drafts, pieces, strict=True)]

    def _advance(self, row: Row, draft: list[int], logits: torch.Tensor) -> list[int]:
        policy, watch = self.policy, self.watches[row.index]
        ids = _as_batch(row.context + draft, logits.device) if watch.processors else logits
        taken = []
        for step, expected in enumerate([*draft, None]):
            scores = logits[step : step + 1]
            if policy.keep_logits:
                watch.logits.append(scores.clone())
            if not row.closes:
                policy.guard.forbid(scores, 0)
            if row.generated < policy.min_new_tokens:
                scores[0, list(row.limits.ends)] = -torch.inf
            for processor in watch.processors:
                scores = processor(ids[:, : len(row.context)], scores)
            if len(scores) != 1:
                raise ValueError("With pencil=True a logits processor gets one row at a time, and must return one.")
            if policy.keep_scores:
                watch.scores.append(scores.clone())

            [token] = policy.pick(scores)
            taken.append(token)
            reduction = row.append(token)
            if policy.streamer is not None:
                policy.stream([token], reduction)
            if watch.criteria and row.stop_reason in (None, "budget"):
                context = _as_batch(row.context, logits.device)
                history = tuple(watch.scores) or None
                verdicts = [criterion(context, history) for criterion in watch.criteria]
                if any(verdicts):
                    row.stop_reason = "criteria"
            if token != expected or row.stop_reason:
                break
        return taken


def _as_batch(tokens: list[int], device: torch.device) -> torch.Tensor:
    return torch.frombuffer(array("q", tokens), dtype=torch.long)[None].to(device)


def _copies(callables: list[Any]) -> list[Any]:
    return [copy.copy(each) for each in callables]


def _for_prompt(processor: Any, prompt: int) -> Processor:
    """`prefix_allowed_tokens_fn` is told the prompt's place in the caller's batch, not in our batch of one."""
    if type(processor) is not generation.PrefixConstrainedLogitsProcessor:
        return processor
    allowed = processor._prefix_allowed_tokens_fn
    return generation.PrefixConstrainedLogitsProcessor(lambda _, ids: allowed(prompt, ids), num_beams=1)
