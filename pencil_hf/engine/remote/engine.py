"""An engine whose forward passes happen elsewhere: send the live context, stop at `[RETURN]`, reduce, send again."""

import asyncio
import random
import threading
import time
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import count
from math import inf
from queue import Empty, SimpleQueue
from typing import Any

from ...core.architecture import context_limit, unwrap
from ...core.rule import Markers
from ...core.sequence import SamplingParams, Sequence
from ...runners.batch import Chunk
from ..engine import EraseEvent, Event, FinishEvent, TokenEvent, read_request
from ..sampler import verify
from .apis import Sampling, Stretch
from .replica import HEALTH_INTERVAL, Replica, Vocabulary

# Tokens arrive a stretch at a time, so this bounds a stream's pauses and the work that a dead replica loses.
MAX_STRETCH = 128


class RemoteEngine:
    """`Engine`'s interface over vLLM or llama-server replicas. Close it, or use it in a `with`.

    A run stays on one replica, whose prefix cache holds its context, and moves to another if that one fails.

    Args:
        model: Only its configs are read, so its weights may be on the meta device.
        tokenizer: Each replica must have the same vocabulary.
        urls: Such as `http://127.0.0.1:8001`. All must be up at the start.
        api_key: For the replicas.
        max_num_seqs: The most runs on each replica. By default llama-server's slots, and 256 on vLLM.
        patience: For how many seconds a run waits when no replica is up, before it ends with an error.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        urls: str | Iterable[str],
        *,
        api_key: str | None = None,
        max_num_seqs: int | None = None,
        patience: float = 30.0,
    ) -> None:
        self.model = model = unwrap(model)
        self.markers = Markers.from_config(model.config)
        self.vocab_size = model.get_input_embeddings().weight.shape[0]
        self.max_num_seqs, self.patience = max_num_seqs, patience
        vocabulary = Vocabulary(tokenizer, self.vocab_size, self.markers)
        urls = [urls] if isinstance(urls, str) else dict.fromkeys(urls)
        self.replicas = [Replica(url, vocabulary, api_key) for url in urls]
        if not self.replicas:
            raise ValueError("A remote engine needs at least one URL.")
        self._unfinished: set[Sequence] = set()
        self._events: SimpleQueue[Event] = SimpleQueue()
        # These belong to the loop's thread.
        self._runs: dict[Sequence, asyncio.Task[None]] = {}
        self._queue, self._freed = asyncio.Lock(), asyncio.Event()
        self._last_up = time.monotonic()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="pencil-remote", daemon=True)
        self._thread.start()
        try:
            self._wait_for(self._connect())
        except BaseException:
            self.close()
            raise

    def add_request(
        self, prompt: Iterable[int], params: SamplingParams | None = None, *, seed: int | None = None, **settings: Any
    ) -> Sequence:
        """As `Engine.add_request`. The sequence may be ahead of its events, until the last of them."""
        sequence = read_request(self.model, prompt, params, seed, settings, self.max_context)
        sampling = Sampling.of(sequence.params)
        self._unfinished.add(sequence)
        self._loop.call_soon_threadsafe(self._start, sequence, sampling)
        return sequence

    def abort_request(self, sequence: Sequence) -> None:
        """Frees its place and finishes it, with the reason "abort", unless it has finished."""
        self._loop.call_soon_threadsafe(lambda: sequence in self._runs and self._runs[sequence].cancel())

    def has_unfinished_requests(self) -> bool:
        return bool(self._unfinished)

    def step(self) -> list[Event]:
        """What has happened since the last call, in order for each sequence. Waits briefly if nothing has."""
        try:
            events = [self._events.get(timeout=0.1)]
        except Empty:
            return []
        events += [self._events.get() for _ in range(self._events.qsize())]
        self._unfinished.difference_update([event.sequence for event in events if type(event) is FinishEvent])
        return events

    def close(self) -> None:
        """Aborts what is unfinished, and disconnects."""
        if not self._loop.is_closed():
            self._wait_for(self._disconnect())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def __enter__(self) -> RemoteEngine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wait_for(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _connect(self) -> None:
        await asyncio.gather(*(replica.check() for replica in self.replicas))
        # The engines want room for the token that they write, though they never read it.
        context = min(replica.api.context for replica in self.replicas)
        self.max_context = int(min(context_limit(self.model.config) or inf, context - 1))
        self._watchers = [asyncio.create_task(replica.watch(self.max_context + 1)) for replica in self.replicas]

    async def _disconnect(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(replica.disconnect() for replica in self.replicas))

    def _start(self, sequence: Sequence, sampling: Sampling) -> None:
        self._runs[sequence] = asyncio.create_task(self._run(sequence, sampling))
        self._runs[sequence].add_done_callback(partial(self._finish, sequence))

    def _finish(self, sequence: Sequence, task: asyncio.Task[None]) -> None:
        del self._runs[sequence]
        if task.cancelled():
            sequence.stop_reason = sequence.stop_reason or "abort"
        elif isinstance(error := task.exception(), Exception):
            sequence.error, sequence.stop_reason = error, "error"
        self._events.put(FinishEvent(sequence, str(sequence.stop_reason)))

    async def _run(self, sequence: Sequence, sampling: Sampling) -> None:
        seeds, failures = random.Random(sequence.seed), 0
        while not sequence.stop_reason:
            before = sequence.generated_tokens
            async with self._place() as (replica, slot):
                try:
                    await self._run_on(replica, slot, sequence, sampling, seeds)
                except ConnectionError as error:
                    replica.mark_down(error)
                    failures = 1 if sequence.generated_tokens > before else failures + 1
                    if failures > len(self.replicas) + 1:  # It may be this request that they all fail on.
                        raise

    async def _run_on(
        self, replica: Replica, slot: int, sequence: Sequence, sampling: Sampling, seeds: random.Random
    ) -> None:
        """A `[RETURN]` that would match nothing is forbidden until the next `[SEP]`, which costs one more request.

        Unless top-k or the like sees the ban, it is the same to let the model try, and to forbid it only if it does.
        """
        _, sep, ret = self.markers
        params, has_tried = sequence.params, False
        while not sequence.stop_reason:
            forbids = (has_tried or sampling.truncates) and sequence.unmatched_returns([]) > 0
            stop, length = sep if forbids else ret, min(sequence.room + 1, MAX_STRETCH)
            # A seed that was sent twice would repeat its random numbers.
            seed, ends = seeds.getrandbits(31), params.eos_token_ids
            stretch = Stretch(sequence.context, length, stop, ends, ret if forbids else None, sampling, seed, slot)
            tokens = await replica.api.complete(stretch)
            tokens = tokens[: tokens.index(stop) + 1] if stop in tokens else tokens
            if not tokens or stretch.forbidden in tokens or max(tokens) >= self.vocab_size:
                raise ValueError(f"{replica.url} wrote no token, a forbidden one or one outside the vocabulary.")
            if has_tried := tokens[-1] == ret and sequence.unmatched_returns(tokens[:-1]) == len(tokens):
                tokens.pop()
            if tokens:
                tokens, reduction = verify(Chunk(sequence, 0, tokens, tokens[:-1], len(tokens)), tokens)
                self._events.put(TokenEvent(sequence, tokens))
                if reduction:
                    self._events.put(EraseEvent(sequence, reduction.call, reduction.sep + 1))

    @asynccontextmanager
    async def _place(self) -> AsyncIterator[tuple[Replica, int]]:
        """A slot on the least busy replica that is up. Runs get theirs in the order in which they came."""
        asked = time.monotonic()
        async with self._queue:
            while not (free := [each for each in self.replicas if each.is_up and len(each.taken) < self._slots(each)]):
                if any(replica.is_up for replica in self.replicas):
                    self._last_up = time.monotonic()
                elif time.monotonic() > max(asked, self._last_up) + self.patience:
                    raise ConnectionError(f"No replica of the engine has been up for {self.patience:g} seconds.")
                self._freed.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(HEALTH_INTERVAL):
                        await self._freed.wait()
        replica = min(free, key=lambda each: len(each.taken) / self._slots(each))
        slot = next(number for number in count() if number not in replica.taken)
        replica.taken.add(slot)
        try:
            yield replica, slot
        finally:
            replica.taken.remove(slot)
            self._freed.set()

    def _slots(self, replica: Replica) -> int:
        return min(filter(None, (replica.api.slots, self.max_num_seqs)), default=256)
