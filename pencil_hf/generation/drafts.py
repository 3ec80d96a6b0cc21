"""Guesses at a row's next tokens, from what followed the same tokens before, in erased thoughts too.

Suffixes of several lengths each guess the token that followed them last, and one more guess continues a copy. Which
to trust is learned during the run: after a variable's name the shortest suffix knows its latest value, and inside a
restated formula the copy knows the place. Nothing here reads a clock or outlives the call, so the same call
always makes the same passes.
"""

from dataclasses import dataclass, field
from itertools import islice
from operator import itemgetter
from typing import Any, NamedTuple

from .copying import CHARACTERS, Copy, as_text
from .row import Row

OWN_ORDERS = (16, 6, 3, 2, 1)  # Suffix lengths that a row looks up in its own history,
SHARED_ORDER = 3  # and in that of all rows, which helps with the phrases that every trace has.
HISTORY = 8192  # Entries in each table.
LONGEST_DRAFT = 63
SCOUTS = 4  # While nearly all guesses miss, only this many rows go on guessing.

TAIL = max(OWN_ORDERS)
suffixes = itemgetter(*(slice(-order, None) for order in (*OWN_ORDERS, SHARED_ORDER)))

# For each guess, the first one that agrees with it; and how much the copy's streak says for its guess.
Evidence = tuple[tuple[int, ...], float]
COPY_VOTES = (0.7, 2, 2, 2, 7)  # after a streak of 0, 1, 2, 3, and more


class Costs(NamedTuple):
    """What a forward pass costs, measured in what one more token costs."""

    of_pass: float
    of_row: float
    block: int = 1  # Tokens are paid for this many at a time.
    first_chance: float = 0  # A draft must start this well, where one token a row has a quicker route than two.
    is_padded: bool = False  # Every row pays for the longest draft.


class Record:
    """How often each guess was right in one kind of situation."""

    __slots__ = ("best", "hits", "prior", "total")

    def __init__(self, hits: list[float], total: float, prior: "Record | None" = None) -> None:
        self.hits, self.total, self.prior = hits, total, prior
        self.best = hits.index(max(hits))

    def count(self, right: int) -> None:
        """Notes that guess number `right` was right, or with 0 that none was."""
        hits = self.hits
        self.total += 1
        if right:
            hits[right] += 1
            if hits[right] > hits[self.best]:
                self.best = right
        if self.total > 64:  # Forget, so that drafts shorten soon after the text changes its ways.
            self.hits, self.total = [each / 2 for each in hits], self.total / 2
        elif self.prior and self.total < 6:
            self.prior.count(right)


@dataclass
class History:
    """What one row's guesses come from. Suffixes are strings, a character a token, as those hash fastest."""

    tables: list[dict[str, int]]  # from suffix to next token
    context: str
    tail: str  # the last tokens, erased or not
    copy: Copy = field(default_factory=Copy)
    lookups: list[tuple[tuple[str, ...], tuple[int | None, ...], Record, Copy]] = field(default_factory=list)


class Drafter:
    """Proposes for each row as many tokens as are likely to repay their place in the pass."""

    def __init__(self, stops: frozenset[int]) -> None:
        self.stops: frozenset[int | None] = stops | {None}
        self.histories: dict[int, History] = {}
        self.shared: dict[str, int] = {}
        self.priors: dict[Evidence, Record] = {}
        self.records: dict[tuple[str, Evidence], Record] = {}
        self.drafted = self.taken = 1.0  # recent averages for one row in one pass
        self.luck = 0.5  # the recent share of tokens that were guessed

    def start(self, row: Row) -> None:
        prompt = row.context[-HISTORY:]
        text = as_text(prompt)
        tables = [{text[end - order : end]: prompt[end] for end in range(order, len(prompt))} for order in OWN_ORDERS]
        self.histories[row.index] = History([*tables, self.shared], as_text(row.context), text[-TAIL:])

    def propose(self, rows: list[Row], costs: Costs) -> list[list[int]]:
        # A token is worth drafting if its chance, times what a token now costs to generate, exceeds its own cost.
        cost_of_token = (costs.of_pass / len(rows) + costs.of_row + self.drafted) / self.taken
        guessing = len(rows) if self.luck > 0.1 else SCOUTS
        drafts = [self._draft(row, 1 / cost_of_token, costs) for row in rows[:guessing]] + [[] for _ in rows[guessing:]]
        if costs.is_padded:
            longest = sorted(map(len, drafts))[len(drafts) * 3 // 4]
            return [draft[:longest] for draft in drafts]
        return drafts

    def _draft(self, row: Row, least_chance: float, costs: Costs) -> list[int]:
        history, records, block = self.histories[row.index], self.records, costs.block
        context, tail, copy, tables = history.context, history.tail, history.copy, history.tables
        room, unread = min(row.room, LONGEST_DRAFT), len(row.context) - row.cached
        draft: list[int] = []
        chance = 1.0
        while True:
            keys = suffixes(tail)
            copied = ord(context[copy.place]) if copy.place < len(context) else None
            guesses = (None, copied, *map(dict.get, tables, keys))
            evidence = tuple(map(guesses.index, guesses)), COPY_VOTES[min(max(copy.streak, 0), 4)]
            record = records.get((tail[-1], evidence)) or self._new_record(tail[-1], evidence)
            history.lookups.append((keys, guesses, record, copy))
            token: Any = guesses[record.best]  # None, for no guess, is one of the stops
            chance *= record.hits[record.best] / record.total
            # The rest of a block that has been begun comes nearly free.
            bar = least_chance / 3 if (unread + len(draft)) % block else least_chance
            if chance < (bar if draft else max(bar, costs.first_chance)) or token in self.stops or len(draft) >= room:
                return draft
            draft.append(token)
            character = chr(token & CHARACTERS)
            context, tail = context + character, tail[-TAIL:] + character
            copy = copy.follow(context)

    def _new_record(self, last_token: str, evidence: Evidence) -> Record:
        if evidence not in self.priors:
            # To begin with, trust a guess by how many agree with it, and by the length of their suffixes.
            agreement, copy_vote = evidence
            votes = [0.0] * len(agreement)
            for guess, first in enumerate(agreement):
                if first:
                    votes[first] += copy_vote if guess == 1 else 1.5 - guess / 6
            self.priors[evidence] = Record([vote / 2 for vote in votes], sum(votes) / 2 + 0.8)
        prior = self.priors[evidence]
        record = self.records[last_token, evidence] = Record([2 * hits / prior.total for hits in prior.hits], 2, prior)
        _bound(self.records)
        return record

    def observe(self, row: Row, taken: list[int]) -> None:
        """Takes note of the tokens that a pass gave `row`."""
        history = self.histories[row.index]
        history.tail = history.tail[-TAIL:] + as_text(taken)
        kept = min(len(history.context), row.cached)
        history.context = history.context[:kept] + as_text(row.context[kept:])
        if history.lookups:
            self._learn(history, taken)
        if row.stop_reason:
            del self.histories[row.index]

    def _learn(self, history: History, taken: list[int]) -> None:
        tables, lookups = history.tables, history.lookups
        for token, (keys, guesses, record, _) in zip(taken, lookups, strict=False):
            self.luck += ((token == guesses[record.best]) - self.luck) / 256
            record.count(guesses.index(token) if token in guesses else 0)
            for table, key in zip(tables, keys):  # noqa: B905
                table[key] = token
        history.copy = lookups[len(taken) - 1][-1].follow(history.context)
        self.drafted += (len(lookups) - self.drafted) / 64
        self.taken += (len(taken) - self.taken) / 64
        lookups.clear()
        if max(map(len, tables)) > HISTORY:
            for table in tables:
                _bound(table)


def _bound(table: dict[Any, Any]) -> None:
    """Drops the older half of a full table."""
    if len(table) > HISTORY:
        for key in list(islice(table, HISTORY // 2)):
            del table[key]
