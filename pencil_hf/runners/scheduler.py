"""A scheduler that reads a shared prefix once, and keeps the same sequences together for a whole turn."""

from bisect import bisect_left

from ..core import scheduler
from ..core.kv_cache import BLOCK_SIZE
from ..core.sequence import Sequence
from .snapshots import SnapshotRunner

SHORTEST_PREFIX = 8  # A shorter one is not worth waiting for.


class Scheduler(scheduler.Scheduler):
    passes = 0

    def is_ready(self, sequence: Sequence) -> bool:
        return super().is_ready(sequence) and (sequence.cached > 0 or not self._awaits_prefix(sequence))

    def end_turn(self, served: int) -> None:
        self.passes += 1
        if self.passes % getattr(self.runner, "passes_per_turn", 1) == 0:
            super().end_turn(served)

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
            self._fork(other, sequence)
        return False

    def _fork(self, source: Sequence, target: Sequence) -> None:
        if isinstance(self.runner, SnapshotRunner):
            self.runner.fork(source, target)
        count = -(-target.cached // BLOCK_SIZE)
        for index, pools in self.cache.pools.items():
            for pool in self.cache.layer(index, [pool.shape[1:] for pool in pools], pools[0]):
                pool[target.blocks[:count]] = pool[source.blocks[:count]]
