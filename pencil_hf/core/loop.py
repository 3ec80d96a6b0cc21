"""The decode loop."""

from collections import deque

from .cache import Size
from .choosing import BulkChooser, StepwiseChooser
from .drafts import Drafter
from .flat import FlatPasses
from .padded import PaddedPasses
from .row import Row

FIRST_ROOM = 128  # The cache starts with room for this many tokens after the longest prompt.


def decode(
    rows: list[Row], passes: FlatPasses | PaddedPasses, chooser: BulkChooser | StepwiseChooser, drafter: Drafter | None
) -> None:
    """Runs every row to its stop. A row's place in `active` is its row of the cache."""
    length = max(len(row.context) + min(row.room + 1, FIRST_ROOM) for row in rows)
    passes.cache.expected = Size(min(len(rows), passes.max_rows), length)
    may_wait = not chooser.policy.criteria  # Under a deadline, rows that could have started would get nothing.
    waiting = deque(rows)
    active: list[Row] = []
    while waiting or active:
        while waiting and passes.has_room(active, drafter.tokens_per_row if drafter and may_wait else 1):
            active.append(row := waiting.popleft())
            chooser.start(row)
            if drafter:
                drafter.start(row)

        drafts = drafter.propose(active, passes.costs(len(active))) if drafter else [[] for _ in active]
        logits = passes(active, drafts)  # [sum(1 + len(draft)), vocabulary]
        taken = chooser.advance(active, drafts, logits)

        for slot in reversed(range(len(active))):
            row = active[slot]
            if drafter:
                drafter.observe(row, taken[slot])
            if row.stop_reason:
                last = active.pop()
                if last is not row:
                    passes.cache.move(len(active), slot)
                    active[slot] = last
