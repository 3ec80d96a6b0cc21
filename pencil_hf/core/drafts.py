"""How far to trust the guesses: a draft is as long as is likely to repay its place in the pass."""

from typing import NamedTuple

from .copying import as_text
from .guessing import Guesser, Habits
from .row import Row

LONGEST_DRAFT = 63
LEAST_LUCK = 0.1  # While a smaller share of the guesses hit,
SCOUTS = 4  # only this many rows go on guessing.


class Costs(NamedTuple):
    """What a forward pass costs, measured in what one more token costs."""

    of_pass: float
    of_row: float
    block: int = 1  # A row's tokens are paid for this many at a time.
    first_chance: float = 0  # A draft must start this well, where one token a row has a quicker route than two.
    is_padded: bool = False  # Every row pays for the longest draft.


class Drafter:
    """Proposes each row's next tokens, up to the first of `stops`."""

    def __init__(self, stops: frozenset[int]) -> None:
        self.stops = {"", *as_text(stops)}
        self.habits = Habits()
        self.guessers: dict[int, Guesser] = {}
        self.drafted = self.taken = 1.0  # recent averages for one row in one pass
        self.luck = 0.5  # the recent share of tokens that were guessed

    @property
    def tokens_per_row(self) -> float:
        """What a row is expected to add to the next pass."""
        return self.drafted if self.luck > LEAST_LUCK else 1

    def start(self, row: Row) -> None:
        self.guessers[row.index] = Guesser(row, self.habits)

    def propose(self, rows: list[Row], costs: Costs) -> list[list[int]]:
        # A token is worth drafting if its chance, times what a token now costs to generate, exceeds its own cost.
        least_chance = self.taken / (costs.of_pass / len(rows) + costs.of_row + self.drafted)
        guessing = len(rows) if self.luck > LEAST_LUCK else SCOUTS
        first_chance = max(costs.first_chance, least_chance)
        drafts = [self._draft(row, first_chance, least_chance, costs.block) for row in rows[:guessing]]
        drafts += [[] for _ in rows[guessing:]]
        if costs.is_padded:
            longest = sorted(map(len, drafts))[len(drafts) * 3 // 4]
            return [draft[:longest] for draft in drafts]
        return drafts

    def _draft(self, row: Row, bar: float, least_chance: float, block: int) -> list[int]:
        room, unread, stops = min(row.room, LONGEST_DRAFT), len(row.context) - row.cached, self.stops
        draft: list[int] = []
        chance = 1.0
        for token, step_chance in self.guessers[row.index].guesses():
            chance *= step_chance
            if chance < bar or token in stops or len(draft) >= room:
                break
            draft.append(ord(token))
            # The rest of a block that has been begun comes nearly free.
            bar = least_chance / 3 if (unread + len(draft)) % block else least_chance
        return draft

    def observe(self, row: Row, taken: list[int]) -> None:
        """Takes note of the tokens that a pass gave `row`."""
        guesser = self.guessers[row.index]
        drafted = len(guesser.ballots)
        guessed = guesser.learn(row, taken)
        if drafted:
            self.drafted += (drafted - self.drafted) / 64
            self.taken += (len(taken) - self.taken) / 64
            self.luck += (guessed - len(taken) * self.luck) / 256
        if row.stop_reason:
            del self.guessers[row.index]
