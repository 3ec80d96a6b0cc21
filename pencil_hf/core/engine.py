"""The engine: requests come and go at any time, and each step is one forward pass for those that are running."""

import random
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from math import inf
from typing import Any, NamedTuple

import torch

from .architecture import check_architecture, context_limit, erases_by_mask, rope_length, unwrap
from .kv_cache import KVCache
from .proposer import NgramProposer, Proposer
from .rule import Markers
from .runner import ModelRunner
from .sampler import sample, verify
from .scheduler import Scheduler
from .sequence import Chunk, SamplingParams, Sequence
from .sequential_runner import SequentialRunner
from .settings import check_wrappers, read_settings


class TokenEvent(NamedTuple):
    """`sequence` wrote `tokens`. Only the last can be a `[RETURN]`."""

    sequence: Sequence
    tokens: list[int]


class EraseEvent(NamedTuple):
    """The `[RETURN]` just written went, and with it `context[start:stop]`."""

    sequence: Sequence
    start: int
    stop: int


class FinishEvent(NamedTuple):
    """The last event of `sequence`."""

    sequence: Sequence
    reason: str


Event = TokenEvent | EraseEvent | FinishEvent


class Engine:
    """Generates under the rule for any number of requests, with continuous batching and speculative decoding.

    One thread calls `step`; any may add and abort requests.

    Args:
        model: A model that has been through `enable_pencil`, bare or wrapped by PEFT.
        max_num_seqs: How many requests run at once; the others wait. By default 64 on a CPU and 256 elsewhere.
        max_cache_bytes: The budget for keys and values. By default half of the device's free memory.
    """

    scheduler_class = Scheduler

    def __init__(self, model: Any, *, max_num_seqs: int | None = None, max_cache_bytes: int | None = None) -> None:
        self.model = model = unwrap(model)
        self.markers = Markers.from_config(model.config)
        check_architecture(model.config)
        check_wrappers(model)
        if max_num_seqs is None:
            max_num_seqs = 64 if model.device.type == "cpu" else 256
        if max_num_seqs < 1:
            raise ValueError(f"max_num_seqs must be at least 1, not {max_num_seqs}.")
        self.max_context = context_limit(model.config) or inf
        self.vocab_size = model.get_input_embeddings().weight.shape[0]
        with torch.inference_mode():
            self.runner = self.make_runner(KVCache(model, max_cache_bytes))
        self.proposer = self.make_proposer()
        self.scheduler = self.scheduler_class(self.runner, self.proposer, min(max_num_seqs, self.runner.max_num_seqs))
        self._added: deque[Sequence] = deque()
        self._aborted: deque[Sequence] = deque()

    def make_runner(self, cache: KVCache) -> ModelRunner:
        is_paged = erases_by_mask(self.model) and not rope_length(self.model.config)
        return (ModelRunner if is_paged else SequentialRunner)(self.model, cache)

    def make_proposer(self) -> Proposer:
        return NgramProposer()

    def add_request(
        self, prompt: Iterable[int], params: SamplingParams | None = None, *, seed: int | None = None, **settings: Any
    ) -> Sequence:
        """Queues a prompt of token ids, and returns the sequence that the request's events will name.

        Args:
            params: Ready-made settings, in place of `settings`.
            seed: Decides a sample, whatever else is running. By default it is drawn from PyTorch's generator.
            settings: As for `generate`: `max_new_tokens`, `do_sample`, `temperature`, `output_trace` and so on.
        """
        prompt, params, seed = read_request(self.model, self.vocab_size, prompt, params, seed, settings)
        params = params if self.runner.speculates else replace(params, speculate=False)
        # Hashed, so that the streams of neighbouring seeds do not overlap.
        sequence = Sequence(prompt, self.markers, params, self.max_context, random.Random(seed).getrandbits(64))
        limit = min(self.max_context, self.runner.cache.max_tokens)
        if not 0 < len(sequence.context) <= limit:
            holder = "this model reads" if limit == self.max_context else "max_cache_bytes holds"
            raise ValueError(f"The prompt has {len(sequence.context)} tokens once reduced, and {holder} 1 to {limit}.")
        self._added.append(sequence)
        return sequence

    def abort_request(self, sequence: Sequence) -> None:
        """The next step frees its place and finishes it, with the reason "abort", unless it has finished."""
        self._aborted.append(sequence)

    def has_unfinished_requests(self) -> bool:
        return bool(self._added or self.scheduler.waiting or self.scheduler.running)

    @torch.inference_mode()
    def step(self) -> list[Event]:
        """One forward pass. Returns what happened, in order for each sequence."""
        events = self._take_requests()
        chunks = self.scheduler.schedule()
        if chunks:
            logits = self.runner.run(chunks)
            for chunk in chunks:
                chunk.sequence.cached = chunk.start + len(chunk.tokens) - len(chunk.draft)
            chunks = [chunk for chunk in chunks if chunk.wanted]
            for chunk, choices in zip(chunks, sample(chunks, logits), strict=True):
                events += self._advance(chunk, choices)
        for sequence in [each for each in self.scheduler.running if each.stop_reason]:
            self.scheduler.remove(sequence)
            events.append(FinishEvent(sequence, str(sequence.stop_reason)))
        return events

    def _take_requests(self) -> list[Event]:
        # In this order, so that a request is known by the time its abort is.
        aborted = [self._aborted.popleft() for _ in range(len(self._aborted))]
        if self._added:
            self.runner.refresh()
            self.scheduler.waiting += [self._added.popleft() for _ in range(len(self._added))]
        events: list[Event] = []
        for sequence in aborted:
            if not sequence.stop_reason:
                queue = self.scheduler if sequence in self.scheduler.running else self.scheduler.waiting
                queue.remove(sequence)
                sequence.stop_reason = "abort"
                events.append(FinishEvent(sequence, "abort"))
        return events

    def _advance(self, chunk: Chunk, choices: Iterable[int]) -> list[Event]:
        sequence = chunk.sequence
        tokens, reduction = verify(chunk, choices, self.runner.device)
        if sequence.params.speculate:
            self.proposer.observe(sequence, chunk.draft, tokens)
        events: list[Event] = [TokenEvent(sequence, tokens)] if tokens else []
        return [*events, EraseEvent(sequence, reduction.call, reduction.sep + 1)] if reduction else events


def read_request(
    model: Any,
    vocab_size: int,
    prompt: Iterable[int],
    params: SamplingParams | None,
    seed: int | None,
    settings: dict[str, Any],
) -> tuple[list[int], SamplingParams, int]:
    """The arguments of `add_request`, checked and with their defaults filled in."""
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else list(prompt)
    if params is not None and settings:
        raise ValueError(f"Give either params or {', '.join(settings)}, not both.")
    if not all(type(token) is int and 0 <= token < vocab_size for token in prompt):
        raise ValueError(f"A prompt is a list of token ids from 0 to {vocab_size - 1:,}.")
    params = params or read_settings(model, settings, len(prompt))[0]
    if seed is None:
        seed = int(torch.randint(1 << 62, ())) if params.do_sample else 0
    return prompt, params, seed
