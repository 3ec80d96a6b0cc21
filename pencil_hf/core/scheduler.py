"""Continuous batching: which sequences the next forward pass reads, and how much of each."""

from collections import deque

from .proposer import Proposer
from .runner import ModelRunner
from .sequence import Chunk, Sequence


class Scheduler:
    """Sequences wait, then run. When the cache is full, the latest goes back to wait, and is read again later."""

    def __init__(self, runner: ModelRunner, proposer: Proposer, max_num_seqs: int) -> None:
        self.runner, self.cache, self.proposer, self.max_num_seqs = runner, runner.cache, proposer, max_num_seqs
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.first = 0  # whose turn it is, when not all fit in a pass

    def schedule(self) -> list[Chunk]:
        """The next pass: as many tokens as the runner takes at once, drafts included."""
        self._admit()
        chunks: dict[Sequence, Chunk] = {}
        budget = self.runner.max_batch_tokens
        for sequence in self.running[self.first :] + self.running[: self.first]:
            if budget <= 0:
                break
            if not self.is_ready(sequence):
                continue
            start, tokens = sequence.cached, sequence.context[sequence.cached :]
            if len(tokens) > self.runner.max_prefill_tokens:
                chunk = Chunk(sequence, start, tokens[: self.runner.max_prefill_tokens], [], 0)
            else:
                draft = self.proposer.propose(sequence) if sequence.params.speculate else []
                draft = draft if draft and self.cache.resize(sequence, len(sequence.context) + len(draft)) else []
                chunk = Chunk(sequence, start, tokens + draft, draft, len(draft) + 1)
            if chunk.draft or self._make_room(sequence, chunks):
                chunks[sequence] = chunk
                budget -= len(chunk.tokens)
        self.end_turn(len(chunks))
        return list(chunks.values())

    def is_ready(self, sequence: Sequence) -> bool:
        return bool(sequence.blocks)  # It has none if it has just been put back.

    def end_turn(self, served: int) -> None:
        self.first = (self.first + served) % max(len(self.running), 1)

    def remove(self, sequence: Sequence) -> None:
        """Frees all that a running sequence holds."""
        index = self.running.index(sequence)
        del self.running[index]
        self.first -= index < self.first
        self.runner.release(sequence)
        self.proposer.release(sequence)

    def _admit(self) -> None:
        while self.waiting and len(self.running) < self.max_num_seqs:
            sequence = self.waiting[0]
            if not self.cache.resize(sequence, len(sequence.context)) and self.running:
                break
            self.running.append(self.waiting.popleft())
            if not sequence.blocks:
                sequence.stop_reason = "context"  # It alone outgrows the cache.

    def _make_room(self, sequence: Sequence, chunks: dict[Sequence, Chunk]) -> bool:
        while not self.cache.resize(sequence, len(sequence.context)):
            if len(self.running) == 1:
                sequence.stop_reason = "context"
                return False
            latest = self.running[-1]
            chunks.pop(latest, None)
            self.remove(latest)
            latest.cached = 0
            self.waiting.appendleft(latest)
            if latest is sequence:
                return False
        return True
