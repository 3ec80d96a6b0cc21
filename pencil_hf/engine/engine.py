"""The engine: requests come and go at any time, and each step is one forward pass for those that are running."""

from collections import deque
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from math import inf
from typing import Any, NamedTuple

import torch

from ..core.architecture import context_limit, rope_length, unwrap
from ..core.rule import Markers, Reduction
from ..core.sequence import SamplingParams, Sequence, new_sequence
from ..core.settings import check_wrappers, read_settings
from ..runners.architecture import check_architecture, erases_by_mask
from ..runners.batch import Chunk
from ..runners.kv_cache import KVCache
from ..runners.lazy_mask import is_stock_sdpa
from ..runners.masks import mask_reading_attention
from ..runners.padded import PaddedRunner
from ..runners.snapshots import SnapshotRunner
from .sampler import sample, verify
from .scheduler import Scheduler
lazy from ..runners.cpu.runner import CpuRunner
lazy from ..runners.cuda import CudaRunner
lazy from .proposer import VotingProposer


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
        max_cache_bytes: The budget for keys and values. By default half of a GPU's free memory, or a quarter of RAM.
    """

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
        with torch.inference_mode():
            self.runner = make_runner(model, KVCache(model, max_cache_bytes))
        self.proposer = make_proposer(self.runner)
        self.scheduler = Scheduler(self.runner, self.proposer, min(max_num_seqs, self.runner.max_num_seqs))
        self._added: deque[Sequence] = deque()
        self._aborted: deque[Sequence] = deque()

    def add_request(
        self, prompt: Iterable[int], params: SamplingParams | None = None, *, seed: int | None = None, **settings: Any
    ) -> Sequence:
        """Queues a prompt of token ids, and returns the sequence that the request's events will name.

        Args:
            params: Ready-made settings, in place of `settings`.
            seed: Decides a sample, whatever else is running. By default it is drawn from PyTorch's generator.
            settings: As for `generate`: `max_new_tokens`, `do_sample`, `temperature`, `output_trace` and so on.
        """
        return self.add_sequence(read_request(self.model, prompt, params, seed, settings, self.max_context))

    def add_sequence(self, sequence: Sequence) -> Sequence:
        """Queues a request that has been checked."""
        if (length := len(sequence.context)) > (limit := self.runner.cache.max_tokens):
            raise ValueError(f"The prompt has {length} tokens once reduced, and max_cache_bytes holds {limit}.")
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
        if sequence.params.speculate and self.runner.speculates:
            self.proposer.observe(sequence, chunk.draft, tokens)
        events: list[Event] = [TokenEvent(sequence, tokens)] if tokens else []
        return [*events, EraseEvent(sequence, reduction.call, reduction.sep + 1)] if reduction else events


def make_runner(model: Any, cache: KVCache) -> PaddedRunner | SnapshotRunner:
    """The quickest that is exact for the model. Numba and Triton are slow to import, so they wait until needed."""
    if not erases_by_mask(model) or rope_length(model.config):
        return SnapshotRunner(model, cache)
    if is_stock_sdpa(mask_reading_attention(model)):
        if model.device.type == "cpu" and model.dtype in (torch.float32, torch.bfloat16):
            return CpuRunner(model, cache)
        if model.device.type == "cuda" and model.dtype != torch.float64 and find_spec("triton"):
            return CudaRunner(model, cache)
    return PaddedRunner(model, cache)


def make_proposer(runner: PaddedRunner | SnapshotRunner) -> Any:
    return VotingProposer(runner)


def read_request(
    model: Any,
    prompt: Iterable[int],
    params: SamplingParams | None,
    seed: int | None,
    settings: dict[str, Any],
    max_context: float,
) -> Sequence:
    """The sequence for the arguments of `add_request`."""
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else list(prompt)
    if params is not None and settings:
        raise ValueError(f"Give either params or {', '.join(settings)}, not both.")
    return new_sequence(model, prompt, params or read_settings(model, settings, len(prompt))[0], max_context, seed)


def decode(model: Any, sequences: list[Sequence]) -> Iterator[int | Reduction]:
    """What `generate` runs in place of the core's plain loop, with the same results."""
    engine = Engine(model)
    for sequence in sequences:
        engine.add_sequence(sequence)
    while engine.has_unfinished_requests():
        for event in engine.step():
            if type(event) is TokenEvent:
                yield from event.tokens
            elif type(event) is EraseEvent:
                yield Reduction(event.start, event.stop - 1)
            elif event.sequence.error:
                raise event.sequence.error
