"""The paper's algorithm for the puzzle, in this package's words.

Each cell of the table holds its remaining candidates. A call states the table and the open clues, applies each clue
in a call of its own that returns only the changes, tail-calls with the new table, and branches on the smallest cell.
"""

from collections.abc import Sequence
from typing import Any

from ...core.markers import CALL, RETURN, SEP
from ..task import Style, check_length
from . import english
from .english import DIGITS, ITEMS, NUMBERS, PHRASES
from .puzzle import (
    FIRST_GIVEN_SECOND,
    FIRST_HOUSE,
    SECOND_GIVEN_FIRST,
    Clue,
    Puzzle,
    check_range,
    houses_in,
    is_settled,
)

_TEXT = """Table House may be nothing Open clues Apply Clue says Remove from since it settled elsewhere cannot
    stay there Put only fits here was now No change holds Contradiction Branch on Try Solution Fail"""
OWN_WORDS = ["\n", *_TEXT.split()]

Cell = tuple[int, str]


class Search:
    """Writes the trace of one puzzle."""

    # Without a word of its own, a tail call that narrows nothing would bring back the context that led to it.
    tail_call = f"{SEP} {CALL} now"

    def __init__(self, puzzle: Puzzle, limit: float) -> None:
        self.puzzle, self.limit = puzzle, limit
        self.groups = dict(zip(english.CATEGORIES, puzzle.groups, strict=False))
        self.cells = [(house, name) for house in range(puzzle.houses) for name in self.groups]
        self.words: list[str] = []

    def trace(self) -> list[str]:
        self._call(self.puzzle.open_domains(), list(range(len(self.puzzle.clues))))
        return self.words[:-1]

    def _write(self, *lines: str) -> None:
        for line in lines:
            self.words += [*line.split(), "\n"]
        check_length(self.words, self.limit)

    def _call(self, domains: list[int], clues: list[int]) -> list[int] | None:
        self._state(CALL, domains, clues)
        clues = [index for index in clues if not self._apply(domains, index)]
        self._state(self.tail_call, domains, clues)
        self._write(RETURN)
        solution = self._branch(domains, clues)
        *lines, last = [f"{SEP} Solution", *self._table(solution)] if solution else [f"{SEP} Fail"]
        self._write(*lines, f"{last} {RETURN}")
        return solution

    def _branch(self, domains: list[int], clues: list[int]) -> list[int] | None:
        cells = {cell: self._candidates(domains, cell) for cell in self.cells}
        if not all(cells.values()) or not all(domains):
            self._write("Contradiction")
            return None
        undecided = [cell for cell in self.cells if len(cells[cell]) > 1]
        if not undecided:
            places = [domain.bit_length() - 1 for domain in domains]
            solved = all(is_settled(domains[item]) for item in self.puzzle.items)
            if solved and all(self.puzzle.clues[index].holds(places) for index in clues):
                return domains
            self._write("Contradiction")
            return None
        house, name = cell = min(undecided, key=lambda cell: len(cells[cell]))
        self._write(f"Branch on house {DIGITS[house]} {name} : {self._names(cells[cell])}")
        for item in cells[cell]:
            self._write(f"Try {ITEMS[item]} in house {DIGITS[house]}")
            guess = [d & ~(1 << house) if other in self.groups[name] else d for other, d in enumerate(domains)]
            guess[item] = 1 << house
            if solution := self._call(guess, clues):
                return solution
        return None

    def _apply(self, domains: list[int], index: int) -> bool:
        """Narrows `domains` by one clue. True if the clue now holds for good."""
        kind, first, second = clue = self.puzzle.clues[index]
        before = domains[:]
        self._write(f"Apply {NUMBERS[index]} {CALL}")
        for group in self.groups.values():
            if first in group or second in group:
                self._use_singles(domains, group)
        self._write(f"Clue says {ITEMS[first]} is {PHRASES[kind]} {ITEMS[second]}")
        if second < FIRST_HOUSE:
            self._remove(domains, second, ~SECOND_GIVEN_FIRST[kind][domains[first]], "it cannot stay there")
        self._remove(domains, first, ~FIRST_GIVEN_SECOND[kind][domains[second]], "it cannot stay there")
        changes = [
            f"House {DIGITS[cell[0]]} {cell[1]} was {self._names(old)} , now {self._names(new)}"
            for cell in self.cells
            if (old := self._candidates(before, cell)) != (new := self._candidates(domains, cell))
        ]
        self._write(SEP, *(changes or ["No change"]), RETURN)
        if done := _is_met(clue, domains):
            self._write(f"Clue {NUMBERS[index]} holds")
        return done

    def _use_singles(self, domains: list[int], group: range) -> None:
        for house in range(self.puzzle.houses):
            candidates = [item for item in group if domains[item] >> house & 1]
            if len(candidates) == 1:
                self._remove(domains, candidates[0], ~(1 << house), "it is settled elsewhere")
        for item in group:
            rivals = [other for other in group if other != item and domains[other] & domains[item]]
            if is_settled(domains[item]) and rivals:
                place = DIGITS[houses_in(domains[item])[0]]
                self._write(f"Put {ITEMS[item]} in house {place} since it only fits here")
                for other in rivals:
                    domains[other] &= ~domains[item]

    def _remove(self, domains: list[int], item: int, houses: int, reason: str) -> None:
        for house in houses_in(domains[item] & houses):
            self._write(f"Remove {ITEMS[item]} from house {DIGITS[house]} since {reason}")
        domains[item] &= ~houses

    def _state(self, opening: str, domains: list[int], clues: list[int]) -> None:
        open_clues = " ".join(NUMBERS[index] for index in clues)
        self._write(f"{opening} Table", *self._table(domains), f"Open clues : {open_clues}")

    def _table(self, domains: list[int]) -> list[str]:
        lines = []
        for house in range(self.puzzle.houses):
            lines.append(f"House {DIGITS[house]}")
            for name in self.groups:
                candidates = self._candidates(domains, (house, name))
                lines.append(f"{name} {'is' if len(candidates) == 1 else 'may be'} {self._names(candidates)}")
        return lines

    def _candidates(self, domains: list[int], cell: Cell) -> list[int]:
        return [item for item in self.groups[cell[1]] if domains[item] >> cell[0] & 1]

    @staticmethod
    def _names(items: list[int]) -> str:
        return " ".join(ITEMS[item] for item in items) or "nothing"


def _is_met(clue: Clue, domains: list[int]) -> bool:
    first, second = domains[clue.first], domains[clue.second]
    return is_settled(first) and is_settled(second) and bool(SECOND_GIVEN_FIRST[clue.kind][first] & second)


def _answer(puzzle: Puzzle, words: Sequence[str]) -> Any:
    if list(words[-1:]) == ["Fail"]:
        return False
    if "Solution" not in words:
        return None
    named = [word for word in words[len(words) - words[::-1].index("Solution") :] if word in ITEMS[:FIRST_HOUSE]]
    places = {ITEMS.index(word): index // len(puzzle.categories) for index, word in enumerate(named)}
    return puzzle.grid(places) if sorted(places) == puzzle.items and len(named) == len(places) else None


PAPER = Style(
    words=[*english.words(), *OWN_WORDS],
    limits=english.LIMITS,
    prompt=english.state,
    trace=lambda puzzle, limit: Search(puzzle, limit).trace(),
    answer=_answer,
    check=check_range,
)
