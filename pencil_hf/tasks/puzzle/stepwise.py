"""Search with narrowing, written so that every token is one look-up or one operation on two sets.

A call opens with a table of each item's possible houses, such as `red {1,3}`; an item's latest set is the one that
counts. The solver picks the first unsettled item in the clues, puts it in its lowest house in a new call, goes once
through the clues and the categories, and tail-calls with the new table. If that call fails it takes the house away
instead, and picks next the item that ran out of houses, so that one contradiction is not met under every other guess.

    #3 red {1,2} left {2,3} cat {1,2,4} {2} {1} red {1,2} {1}

reads: red may be in 1 or 2, so the clue allows 2 or 3; cat's set shrinks to 2; that allows 1; so red's shrinks to 1.
A category is read forward and then backward, each item being followed by its old set, its new set and the houses
still free. When the items in the clues are settled, one more reading checks them, and the rest fill the free houses.
"""

from collections.abc import Callable, Sequence
from typing import Any

from ...core.markers import CALL, RETURN, SEP
from ..task import Style, check_length
from . import english
from .english import ITEMS, NUMBERS
from .puzzle import (
    ANYWHERE,
    FIRST_GIVEN_SECOND,
    RELATIONS,
    SECOND_GIVEN_FIRST,
    Puzzle,
    check_range,
    houses_in,
    is_settled,
)

SETS = ["{" + ",".join(str(house + 1) for house in houses_in(domain)) + "}" for domain in range(ANYWHERE + 1)]
OWN_WORDS = ["pick", "check", "forward", "backward", "fail", "solved"]


def _lowest(domain: int) -> int:
    return domain & -domain


class Search:
    """Writes the trace of one puzzle."""

    anywhere = ANYWHERE

    def __init__(self, puzzle: Puzzle, limit: float) -> None:
        self.puzzle, self.items, self.limit = puzzle, puzzle.items, limit
        self.words: list[str] = []
        self.emptied: list[int] = []  # the item that last ran out of houses, once one has

    def trace(self) -> list[str]:
        domains = self.puzzle.open_domains()
        self.words += [CALL, *self._entries(domains, self.items)]
        self._search(domains)
        return self.words

    def _search(self, domains: list[int]) -> list[int] | None:
        """Finishes a call that holds this table."""
        check_length(self.words, self.limit)
        retry: list[int] = []
        while (item := self._pick(domains, retry)) is not None:
            lowest = _lowest(domains[item])
            self.words.append(CALL)
            guess = domains[:]
            if self._assume(guess, item, lowest, []) and (solution := self._search(guess)):
                return self._solved(solution)
            if not self._assume(domains, item, domains[item] - lowest, retry := self.emptied):
                return None
        if not self._narrow(domains):
            return None
        self._fill(domains)
        return self._solved(domains)

    def _pick(self, domains: list[int], retry: list[int]) -> int | None:
        self.words += [CALL, "pick"]
        for label, items in self._candidates(retry):
            self.words += label
            for item in items:
                self.words += (entry := self._entries(domains, [item]))
                if not is_settled(domains[item]):
                    self.words += [SEP, *entry, RETURN]
                    return item
        self.words += [SEP, "check", RETURN]
        return None

    def _candidates(self, retry: list[int]) -> list[tuple[list[str], Sequence[int]]]:
        """The items to pick from, in groups, each after its label."""
        clues = [([number], clue[1:]) for number, clue in zip(NUMBERS, self.puzzle.clues, strict=False)]
        return [([], retry), *clues, ([NUMBERS[len(clues)], "end"], [])]

    def _assume(self, domains: list[int], item: int, domain: int, retry: list[int]) -> bool:
        domains[item] = domain
        self.words += [ITEMS[item], SETS[domain]]
        if consistent := self._narrow(domains):
            note = [word for other in retry for word in ("retry", ITEMS[other])]
            self.words += [SEP, CALL, *self._entries(domains, self.items), *note, RETURN]
        return consistent

    def _narrow(self, domains: list[int]) -> bool:
        """Reads the clues and the categories once. At an empty set, the call fails."""
        words = self.words
        for number, (kind, first, second) in zip(NUMBERS, self.puzzle.clues, strict=False):
            allowed = SECOND_GIVEN_FIRST[kind][domains[first]] & self.anywhere
            words += [number, ITEMS[first], SETS[domains[first]], kind, SETS[allowed]]
            if not self._restrict(domains, second, domains[second] & allowed):
                return False
            allowed = FIRST_GIVEN_SECOND[kind][domains[second]] & self.anywhere
            words.append(SETS[allowed])
            if not self._restrict(domains, first, domains[first] & allowed):
                return False
        words += [NUMBERS[len(self.puzzle.clues)], "end"]
        return self._sweep(domains, "forward") and self._sweep(domains, "backward", step=-1)

    def _fill(self, domains: list[int]) -> None:
        self._sweep(domains, "fill", keep=_lowest)

    def _sweep(self, domains: list[int], name: str, step: int = 1, keep: Callable[[int], int] = int) -> bool:
        """Goes through each category, and keeps every item out of the houses that those before it have settled in."""
        self.words.append(name)
        for category, group in zip(english.CATEGORIES, self.puzzle.groups, strict=False):
            free = self.anywhere
            self.words += [category, SETS[free]]
            for item in group[::step]:
                if not self._restrict(domains, item, keep(domains[item] & free)):
                    return False
                free -= domains[item] if is_settled(domains[item]) else 0
                self.words.append(SETS[free])
        return True

    def _restrict(self, domains: list[int], item: int, domain: int) -> int:
        self.words += (ITEMS[item], SETS[domains[item]], SETS[domain])
        domains[item] = domain
        if not domain:
            self._fail(item)
        return domain

    def _fail(self, item: int) -> None:
        self.emptied = [item]
        self.words += [SEP, "fail", ITEMS[item], RETURN]

    def _solved(self, domains: list[int]) -> list[int]:
        self.words += [SEP, "solved", *self._entries(domains, self.items), RETURN]
        return domains

    @staticmethod
    def _entries(domains: list[int], items: Sequence[int]) -> list[str]:
        return [word for item in items for word in (ITEMS[item], SETS[domains[item]])]


def _answer(puzzle: Puzzle, words: Sequence[str]) -> Any:
    if "fail" in words[-2:]:
        return False
    items = puzzle.items
    table = list(words[-2 * len(items) - 1 :])
    places = {SETS[1 << house]: house for house in range(puzzle.houses)}
    if table[:1] + table[1::2] != ["solved", *(ITEMS[item] for item in items)] or len(table) <= 2 * len(items):
        return None
    return puzzle.grid({item: places.get(word, -1) for item, word in zip(items, table[2::2], strict=True)})


STEPWISE = Style(
    words=[*english.words(), *RELATIONS, *SETS, *OWN_WORDS, "retry", "fill"],
    limits=english.LIMITS,
    prompt=english.state,
    trace=lambda puzzle, limit: Search(puzzle, limit).trace(),
    answer=_answer,
    check=check_range,
)
