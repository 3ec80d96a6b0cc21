"""The one thread that steps the engine, and hands each run's tokens to the event loop."""

import asyncio
import logging
import threading
from collections import deque
from typing import Any

from ..core.sequence import SamplingParams, Sequence
from ..engine.engine import FinishEvent, TokenEvent

logger = logging.getLogger(__name__)


class Job:
    """One run. `tokens` fills if it is watched, and `finished` gives the stop reason."""

    def __init__(self, sequence: Sequence, is_watched: bool, loop: asyncio.AbstractEventLoop) -> None:
        self.sequence, self.is_watched = sequence, is_watched
        self.tokens: deque[list[int]] = deque()
        self.finished: asyncio.Future[str] = loop.create_future()

    def take_tokens(self) -> list[int]:
        return [token for _ in range(len(self.tokens)) for token in self.tokens.popleft()]


class Worker:
    def __init__(self, engine: Any) -> None:
        self.engine = engine
        self.jobs: dict[Sequence, Job] = {}
        self._changed = threading.Condition()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="pencil-engine", daemon=True)
        self._thread.start()

    def submit(
        self, prompt: list[int], params: SamplingParams, seed: int, is_watched: bool, loop: asyncio.AbstractEventLoop
    ) -> Job:
        with self._changed:  # so that the job is known by the time of its first event
            sequence = self.engine.add_request(prompt, params, seed=seed)
            job = self.jobs[sequence] = Job(sequence, is_watched, loop)
            self._changed.notify()
        return job

    def abort(self, job: Job) -> None:
        if job.sequence in self.jobs:
            self.engine.abort_request(job.sequence)

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed or self.engine.has_unfinished_requests())
            if self._is_closed:
                return
            try:
                events = self.engine.step()
            except Exception:  # Such as a GPU out of memory. Those who were there get an error, and the server goes on.
                logger.exception("A step of the engine failed.")
                with self._changed:
                    events = [FinishEvent(sequence, "error") for sequence in self.jobs]
                for event in events:
                    self.engine.abort_request(event.sequence)
            with self._changed:
                self._deliver(events)

    def _deliver(self, events: list[Any]) -> None:
        for event in events:
            if job := self.jobs.get(event.sequence):
                if job.is_watched and type(event) is TokenEvent:
                    job.tokens.append(event.tokens)
                elif type(event) is FinishEvent:
                    del self.jobs[event.sequence]
                    if not (loop := job.finished.get_loop()).is_closed():
                        loop.call_soon_threadsafe(job.finished.set_result, event.reason)
