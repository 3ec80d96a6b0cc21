"""Search with narrowing, written so that every token is one look-up or one operation on two sets.

A call opens with a table of each item's possible houses, such as `red {1,3}`; an item's latest set is the one that
counts. The solver picks the first unsettled item, puts it in its lowest house in a new call, goes once through the
clues and the categories, and tail-calls with the new table. If that call fails it takes the house away instead.

    #3 red {1,2} left {2,3} cat {1,2,4} {2} {1} red {1,2} {1}

reads: red may be in 1 or 2, so the clue allows 2 or 3; cat's set shrinks to 2; that allows 1; so red's shrinks to 1.
A category is read forward and then backward, each item being followed by its old set, its new set and the houses
still free. When all is settled, one more reading checks the table.
"""

from collections.abc import Sequence
from typing import Any

from ...core.markers import CALL, RETURN, SEP
from ..task import Style, check_length
from . import english
from .english import ITEMS, NUMBERS
from .puzzle import ANYWHERE, FIRST_GIVEN_SECOND, RELATIONS, SECOND_GIVEN_FIRST, Puzzle, houses_in, is_settled

SETS = ["{" + ",".join(str(house + 1) for house in houses_in(domain)) + "}" for domain in range(ANYWHERE + 1)]


class _Solver:
    def __init__(self, puzzle: Puzzle, limit: float) -> None:
        self.puzzle, self.items, self.limit = puzzle, puzzle.items, limit
        self.words: list[str] = []

    def trace(self) -> list[str]:
        domains = self.puzzle.open_domains()
        self.words += [CALL, *self._table(domains)]
        self._search(domains)
        return self.words

    def _search(self, domains: list[int]) -> list[int] | None:
        """Finishes a call that holds this table."""
        check_length(self.words, self.limit)
        while (item := self._pick(domains)) is not None:
            lowest = domains[item] & -domains[item]
            self.words.append(CALL)
            guess = domains[:]
            if self._assume(guess, item, lowest) and (solution := self._search(guess)):
                return self._solved(solution)
            if not self._assume(domains, item, domains[item] - lowest):
                return None
        return self._solved(domains) if self._narrow(domains) else None

    def _pick(self, domains: list[int]) -> int | None:
        self.words += [CALL, "pick"]
        for item in self.items:
            entry = [ITEMS[item], SETS[domains[item]]]
            self.words += entry
            if not is_settled(domains[item]):
                self.words += [SEP, *entry, RETURN]
                return item
        self.words += [SEP, "check", RETURN]
        return None

    def _assume(self, domains: list[int], item: int, domain: int) -> bool:
        domains[item] = domain
        self.words += [ITEMS[item], SETS[domain]]
        if consistent := self._narrow(domains):
            self.words += [SEP, CALL, *self._table(domains), RETURN]
        return consistent

    def _narrow(self, domains: list[int]) -> bool:
        """Reads the clues and the categories once. At an empty set, the call returns `fail`."""
        words = self.words

        def restrict(item: int, allowed: int) -> int:
            words.extend((ITEMS[item], SETS[domains[item]], SETS[domains[item] & allowed]))
            domains[item] &= allowed
            if not domains[item]:
                words.extend((SEP, "fail", RETURN))
            return domains[item]

        for number, (kind, first, second) in zip(NUMBERS, self.puzzle.clues, strict=False):
            allowed = SECOND_GIVEN_FIRST[kind][domains[first]]
            words += [number, ITEMS[first], SETS[domains[first]], kind, SETS[allowed]]
            if not restrict(second, allowed):
                return False
            allowed = FIRST_GIVEN_SECOND[kind][domains[second]]
            words.append(SETS[allowed])
            if not restrict(first, allowed):
                return False
        words += [NUMBERS[len(self.puzzle.clues)], "end"]
        for direction, step in (("forward", 1), ("backward", -1)):
            words.append(direction)
            for name, group in zip(english.CATEGORIES, self.puzzle.groups, strict=False):
                free = ANYWHERE
                words += [name, SETS[free]]
                for item in group[::step]:
                    if not restrict(item, free):
                        return False
                    free -= domains[item] if is_settled(domains[item]) else 0
                    words.append(SETS[free])
        return True

    def _solved(self, domains: list[int]) -> list[int]:
        self.words += [SEP, "solved", *self._table(domains), RETURN]
        return domains

    def _table(self, domains: list[int]) -> list[str]:
        return [word for item in self.items for word in (ITEMS[item], SETS[domains[item]])]


def _answer(puzzle: Puzzle, words: Sequence[str]) -> Any:
    if list(words[-1:]) == ["fail"]:
        return False
    items = puzzle.items
    table = list(words[-2 * len(items) - 1 :])
    places = {SETS[1 << house]: house for house in range(puzzle.houses)}
    if table[:1] + table[1::2] != ["solved", *(ITEMS[item] for item in items)] or len(table) <= 2 * len(items):
        return None
    return puzzle.grid({item: places.get(word, -1) for item, word in zip(items, table[2::2], strict=True)})


STEPWISE = Style(
    words=[*english.WORDS, *RELATIONS, *SETS, "pick", "check", "forward", "backward", "fail", "solved"],
    limits=english.LIMITS,
    prompt=english.state,
    trace=lambda puzzle, limit: _Solver(puzzle, limit).trace(),
    answer=_answer,
)
