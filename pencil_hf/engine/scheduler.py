"""Continuous batching: which sequences the next forward pass reads, and how much of each."""

from bisect import bisect_left
from collections import deque

from ..core.sequence import Sequence
from ..runners.batch import Chunk
from ..runners.padded import PaddedRunner
from ..runners.snapshots import SnapshotRunner
lazy from .proposer import VotingProposer

SHORTEST_PREFIX = 8  # A shorter one is not worth waiting for.


class Scheduler:
    """Sequences wait, then run. When the cache is full, the latest goes back to wait, and is read again later."""

    def __init__(self, runner: PaddedRunner | SnapshotRunner, proposer: VotingProposer, max_num_seqs: int) -> None:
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
            # A sequence has no blocks if it has just been put back.
            if not sequence.blocks or (not sequence.cached and self._awaits_prefix(sequence)):
                continue
            start, tokens = sequence.cached, sequence.context[sequence.cached :]
            if len(tokens) > self.runner.max_prefill_tokens:
                chunk = Chunk(sequence, start, tokens[: self.runner.max_prefill_tokens], [], 0)
            else:
                draft = self.proposer.propose(sequence) if sequence.params.speculate and self.runner.speculates else []
                draft = draft if draft and self.cache.resize(sequence, len(sequence.context) + len(draft)) else []
                chunk = Chunk(sequence, start, tokens + draft, draft, len(draft) + 1)
            if chunk.draft or self._make_room(sequence, chunks):
                chunks[sequence] = chunk
                budget -= len(chunk.tokens)
        self.first = (self.first + len(chunks)) % max(len(self.running), 1)
        return list(chunks.values())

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

    def _awaits_prefix(self, sequence: Sequence) -> bool:
        """Takes the state of a prefix shared with the sequence before, such as another sample's whole prompt.

        True while that one has yet to read it.
        """
        if not (index := self.running.index(sequence)):
            return False
        other, length = self.running[index - 1], len(sequence.context) - 1
        shared = bisect_left(range(1, length + 1), True, key=lambda n: other.context[:n] != sequence.context[:n])
        if other.cached < shared and not other.generated_tokens and not other.stop_reason:
            return shared >= min(length, SHORTEST_PREFIX)
        if min(shared, other.cached) >= max(min(length, SHORTEST_PREFIX), 1):
            sequence.cached = min(shared, other.cached)
            self.runner.fork(other, sequence)
        return False
