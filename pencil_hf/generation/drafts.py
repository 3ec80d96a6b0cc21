"""Guesses at a row's next tokens, from what followed the same tokens before, in erased thoughts too.

Suffixes of several lengths each guess the token that followed them last. Which one to trust is learned during the
run: after a variable's name the shortest knows its latest value, and inside a copied formula the longest knows the
place. Nothing here reads a clock or outlives the call, so the same call always makes the same passes.
"""

from dataclasses import dataclass, field
from itertools import islice
from operator import itemgetter
from typing import Any, NamedTuple

from .row import Row

OWN_ORDERS = (16, 6, 3, 2, 1)  # Suffix lengths that a row looks up in its own history,
SHARED_ORDER = 3  # and in that of all rows, which helps with the phrases that every trace has.
HISTORY = 8192  # Entries in each table.
LONGEST_DRAFT = 63
CHARACTERS = 0xFFFFF  # Beyond a million, ids share characters. That can only spoil a guess.

TAIL = max(OWN_ORDERS)
suffixes = itemgetter(*(slice(-order, None) for order in (*OWN_ORDERS, SHARED_ORDER)))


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
    """One row's tables from suffix to next token. Suffixes are strings, a character a token, as those hash fastest."""

    tables: list[dict[str, int]]
    tail: str = ""
    lookups: list[tuple[tuple[str, ...], tuple[int | None, ...], Record]] = field(default_factory=list)


class Drafter:
    """Proposes for each row as many tokens as are likely to repay their place in the pass."""

    def __init__(self, stops: frozenset[int]) -> None:
        self.stops: frozenset[int | None] = stops | {None}
        self.histories: dict[int, History] = {}
        self.shared: dict[str, int] = {}
        self.priors: dict[tuple[int, ...], Record] = {}
        self.records: dict[tuple[str, tuple[int, ...]], Record] = {}
        self.drafted = self.taken = 1.0  # recent averages for one row in one pass

    def start(self, row: Row) -> None:
        history = self.histories[row.index] = History([*({} for _ in OWN_ORDERS), self.shared])
        prompt = row.context[-HISTORY:]
        text = _as_text(prompt)
        for table, order in zip(history.tables, OWN_ORDERS, strict=False):
            table.update({text[end - order : end]: prompt[end] for end in range(order, len(prompt))})
        history.tail = text[-TAIL:]

    def propose(self, rows: list[Row], costs: Costs) -> list[list[int]]:
        # A token is worth drafting if its chance, times what a token now costs to generate, exceeds its own cost.
        cost_of_token = (costs.of_pass / len(rows) + costs.of_row + self.drafted) / self.taken
        drafts = [self._draft(row, 1 / cost_of_token, costs) for row in rows]
        if costs.is_padded:
            longest = sorted(map(len, drafts))[len(drafts) * 3 // 4]
            return [draft[:longest] for draft in drafts]
        return drafts

    def _draft(self, row: Row, least_chance: float, costs: Costs) -> list[int]:
        history, records, block = self.histories[row.index], self.records, costs.block
        tail, tables, lookups = history.tail, history.tables, history.lookups
        room, unread = min(row.room, LONGEST_DRAFT), len(row.context) - row.cached
        draft: list[int] = []
        chance = 1.0
        while True:
            keys = suffixes(tail)
            guesses = (None, *map(dict.get, tables, keys))
            situation = tail[-1], tuple(map(guesses.index, guesses))  # the last token, and which guesses agree
            record = records.get(situation) or self._new_record(situation)
            lookups.append((keys, guesses, record))
            token: Any = guesses[record.best]  # None, for no guess, is one of the stops
            chance *= record.hits[record.best] / record.total
            # The rest of a block that has been begun comes nearly free.
            bar = least_chance / 3 if (unread + len(draft)) % block else least_chance
            if chance < (bar if draft else max(bar, costs.first_chance)) or token in self.stops or len(draft) >= room:
                return draft
            draft.append(token)
            tail = tail[-TAIL:] + chr(token & CHARACTERS)

    def _new_record(self, situation: tuple[str, tuple[int, ...]]) -> Record:
        agreement = situation[1]
        if agreement not in self.priors:
            # To begin with, trust a guess by how many agree with it, and by the length of its suffix.
            votes = [agreement.count(guess) * (1 - guess / 8) if guess else 0 for guess in range(len(agreement))]
            self.priors[agreement] = Record([vote / 2 for vote in votes], sum(votes) / 2 + 0.7)
        prior = self.priors[agreement]
        record = self.records[situation] = Record([2 * hits / prior.total for hits in prior.hits], 2, prior)
        _bound(self.records)
        return record

    def observe(self, row: Row, taken: list[int]) -> None:
        """Learns from the tokens that a pass gave `row`."""
        history = self.histories[row.index]
        tables = history.tables
        for token, (keys, guesses, record) in zip(taken, history.lookups, strict=False):
            record.count(guesses.index(token) if token in guesses else 0)
            for table, key in zip(tables, keys):  # noqa: B905
                table[key] = token
        self.drafted += (len(history.lookups) - self.drafted) / 64
        self.taken += (len(taken) - self.taken) / 64
        history.tail = history.tail[-TAIL:] + _as_text(taken)
        history.lookups.clear()
        if max(map(len, tables)) > HISTORY:
            for table in tables:
                _bound(table)
        if row.stop_reason:
            del self.histories[row.index]


def _as_text(tokens: list[int]) -> str:
    return "".join([chr(token & CHARACTERS) for token in tokens])


def _bound(table: dict[Any, Any]) -> None:
    """Drops the older half of a full table."""
    if len(table) > HISTORY:
        for key in list(islice(table, HISTORY // 2)):
            del table[key]
