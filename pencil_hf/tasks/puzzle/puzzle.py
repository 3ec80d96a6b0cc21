"""Einstein's puzzle: houses in a row, one value of each category in each, and clues about where the values are."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

MAX_SIZE = 6
MAX_CLUES = 50
SAYABLE_CLUES = 55  # training goes past the stated limit

# Whether a clue holds when its two sides are in houses `a` and `b`.
RELATIONS: dict[str, Callable[[int, int], bool]] = {
    "same": lambda a, b: a == b,
    "left": lambda a, b: a + 1 == b,
    "right": lambda a, b: a - 1 == b,
    "next": lambda a, b: abs(a - b) == 1,
    "before": lambda a, b: a < b,
    "gap1": lambda a, b: abs(a - b) == 2,
    "at": lambda a, b: a == b,
    "not_at": lambda a, b: a != b,
    "gap2": lambda a, b: abs(a - b) == 3,
    "after": lambda a, b: a > b,
    "not_same": lambda a, b: a != b,
}
# The same clue with its sides swapped. The kinds that are not here are their own converses.
CONVERSES = {"left": "right", "right": "left", "before": "after", "after": "before"}
ABOUT_A_HOUSE = ("at", "not_at")

# An item is one value of one category: `MAX_SIZE * category + value`. The houses follow, as items that never move.
FIRST_HOUSE = MAX_SIZE * MAX_SIZE
# A domain is the set of houses in which an item may still be, as bits.
ANYWHERE = (1 << MAX_SIZE) - 1


def houses_in(domain: int) -> list[int]:
    return [house for house in range(MAX_SIZE) if domain >> house & 1]


def is_settled(domain: int) -> bool:
    return domain.bit_count() == 1


def _supports(holds: Callable[[int, int], bool]) -> list[int]:
    return [
        sum(1 << b for b in range(MAX_SIZE) if any(holds(a, b) for a in houses_in(domain)))
        for domain in range(ANYWHERE + 1)
    ]


def _converse(holds: Callable[[int, int], bool]) -> Callable[[int, int], bool]:
    return lambda a, b: holds(b, a)


# Where a clue lets its second side be, by the domain of its first; and the reverse.
SECOND_GIVEN_FIRST = {kind: _supports(holds) for kind, holds in RELATIONS.items()}
FIRST_GIVEN_SECOND = {kind: _supports(_converse(holds)) for kind, holds in RELATIONS.items()}


class Clue(NamedTuple):
    kind: str
    first: int
    second: int

    def holds(self, places: Sequence[int]) -> bool:
        """`places` gives each item's house."""
        return RELATIONS[self.kind](places[self.first], places[self.second])


@dataclass(frozen=True)
class Puzzle:
    """`categories` maps each name to its values. A grid has the same shape, with the values in house order."""

    categories: dict[str, list[Any]]
    clues: tuple[Clue, ...]

    @property
    def houses(self) -> int:
        return len(next(iter(self.categories.values())))

    @property
    def size(self) -> int:
        return max(self.houses, len(self.categories))

    @property
    def groups(self) -> list[range]:
        """The items of each category."""
        return [range(MAX_SIZE * index, MAX_SIZE * index + self.houses) for index in range(len(self.categories))]

    @property
    def items(self) -> list[int]:
        return [item for group in self.groups for item in group]

    def to_record(self) -> dict[str, Any]:
        names = dict(zip(self.items, (value for values in self.categories.values() for value in values), strict=True))
        names |= {FIRST_HOUSE + house: house + 1 for house in range(self.houses)}
        clues = [[kind, names[first], names[second]] for kind, first, second in self.clues]
        return {"size": self.size, "categories": self.categories, "clues": clues}

    def fingerprint(self) -> str:
        """The same whatever the names, the order of the clues and of their sides, and any repeats."""
        clues = {min((a, b, kind), (b, a, CONVERSES.get(kind, kind))) for kind, a, b in self.clues}
        return f"{self.houses}x{len(self.categories)} {sorted(clues)}"

    def open_domains(self) -> list[int]:
        return [(1 << self.houses) - 1] * FIRST_HOUSE + [1 << house for house in range(MAX_SIZE)]

    def grid(self, places: Sequence[int] | dict[int, int]) -> dict[str, list[Any]] | None:
        """The grid that puts each item in its place, or `None` if two of a category would share a house."""
        grid = {}
        for (name, values), group in zip(self.categories.items(), self.groups, strict=True):
            by_house = {places[item]: value for item, value in zip(group, values, strict=True)}
            if sorted(by_house) != list(range(self.houses)):
                return None
            grid[name] = [by_house[house] for house in range(self.houses)]
        return grid

    def is_right(self, answer: Any) -> bool:
        """Whether `answer` is a grid that meets every clue, or is `False` and there is none."""
        if answer is False:
            return next(self.solutions(troubled_first=True), None) is None
        if not isinstance(answer, dict):
            return False
        places = [0] * FIRST_HOUSE + list(range(MAX_SIZE))
        for (name, values), group in zip(self.categories.items(), self.groups, strict=True):
            row = answer.get(name, [])
            if len(row) != len(values) or set(row) != set(values):
                return False
            places[group.start : group.stop] = map(row.index, values)
        return all(clue.holds(places) for clue in self.clues)

    def solutions(self, *, troubled_first: bool = False) -> Iterator[list[int]]:
        """Each item's house, in every solution.

        `troubled_first` prefers the items that have led to dead ends, so that a contradiction among a few is not
        found again under every arrangement of the rest. It changes the order, on which seeded puzzles depend.
        """
        groups = self.groups
        arcs = [(a, b, SECOND_GIVEN_FIRST[kind], FIRST_GIVEN_SECOND[kind]) for kind, a, b in self.clues]
        # Items that no clue names come last: they cannot cause a dead end.
        named = [item for item in self.items if any(item in clue[1:] for clue in self.clues)]
        trouble = [1] * FIRST_HOUSE
        stack = [(self.open_domains(), 0)]
        while stack:
            domains, guessed = stack.pop()
            if not _narrow(domains, arcs, groups):
                trouble[guessed] += troubled_first
                continue
            unsettled = [i for i in named if domains[i] & (domains[i] - 1)]
            if unsettled := unsettled or [i for i in self.items if domains[i] & (domains[i] - 1)]:
                item = min(unsettled, key=lambda i: domains[i].bit_count() / trouble[i])
                for house in houses_in(domains[item]):
                    stack.append(([*domains[:item], 1 << house, *domains[item + 1 :]], item))
            else:
                yield [domain.bit_length() - 1 for domain in domains]


def check_range(puzzle: Puzzle, clues: int | None = None, *, size: int = MAX_SIZE, most: int = MAX_CLUES) -> None:
    """Refuses a puzzle that is too large. `clues` gives their number, for one whose clues have not been read yet."""
    clues = len(puzzle.clues) if clues is None else clues
    if puzzle.size > size or clues > most:
        raise ValueError(
            f"too large: {puzzle.houses} houses, {len(puzzle.categories)} categories and {clues} clues; "
            f"the limit is {size} houses, {size} categories and {most} clues"
        )


def _narrow(domains: list[int], arcs: list[tuple[int, int, list[int], list[int]]], groups: list[range]) -> bool:
    """Removes impossible houses until nothing changes. False at a contradiction."""
    before = None
    while domains != before:
        before = domains[:]
        for a, b, forward, backward in arcs:
            domains[b] &= forward[domains[a]]
            domains[a] &= backward[domains[b]]
        for group in groups:
            taken = reachable = 0
            for item in group:
                reachable |= (domain := domains[item])
                if not domain & (domain - 1):
                    if not domain or domain & taken:
                        return False
                    taken |= domain
            if reachable.bit_count() < len(group):
                return False
            for item in group:
                if domains[item] & (domains[item] - 1):
                    domains[item] &= ~taken
    return True
