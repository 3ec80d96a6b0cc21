"""Seeded random puzzles: the paper's, and a wider range of the kind that users bring."""

from collections.abc import Sequence
from itertools import islice
from random import Random

from .english import CATEGORIES
from .puzzle import ABOUT_A_HOUSE, FIRST_HOUSE, MAX_CLUES, MAX_SIZE, RELATIONS, Clue, Puzzle


def paper_puzzle(rng: Random, size: int) -> Puzzle:
    """n houses and n categories; clues of the paper's three kinds, a few of them spare; one solution."""
    if not 3 <= size <= MAX_SIZE:
        raise ValueError(f"the paper's puzzles have 3 to {MAX_SIZE} houses, not {size}")
    return Author(rng, size, size, ["same", "left", "right"]).write(pruned=0.4)


def any_shape(rng: Random, size: int) -> list[int]:
    """Numbers of houses and of categories, of which the larger is `size`."""
    if not 1 <= size <= MAX_SIZE:
        raise ValueError(f"puzzles have 1 to {MAX_SIZE} houses and categories, not {size}")
    shape = [size, size if rng.random() < 0.5 else rng.randint(1, size)]
    rng.shuffle(shape)
    return shape


def varied_puzzle(rng: Random, size: int, relations: Sequence[str] = tuple(RELATIONS), most: int = MAX_CLUES) -> Puzzle:
    """Any shape and all kinds of clue. Some have spare clues, several solutions, or none."""
    shape = any_shape(rng, size)
    kinds = ["at", *["same"] * rng.randint(1, 5), *rng.choices(relations, k=10)]
    author = Author(rng, shape[0], shape[1], kinds)
    puzzle = author.write(pruned=rng.choice([0.0, 0.5, 1.0]))
    clues, twist = list(puzzle.clues), rng.random()
    if twist < 0.1:
        clues += [author.true_clue() for _ in range(rng.randint(1, most // 2))]
    elif twist < 0.17:
        clues.append(author.any_clue())
    elif twist < 0.25:
        del clues[: rng.randint(1, 3)]
    rng.shuffle(clues)
    return Puzzle(puzzle.categories, tuple(clues[:most]))


class Author:
    """Draws a solution, and writes clues about it."""

    def __init__(self, rng: Random, houses: int, categories: int, kinds: Sequence[str]) -> None:
        self.rng, self.kinds = rng, kinds
        self.blank = Puzzle({name: values[:houses] for name, values in islice(CATEGORIES.items(), categories)}, ())
        self.items = self.blank.items
        self.places = [0] * FIRST_HOUSE + list(range(MAX_SIZE))
        for group in self.blank.groups:
            self.places[group.start : group.stop] = rng.sample(range(houses), houses)

    def write(self, pruned: float, start: Sequence[Clue] = ()) -> Puzzle:
        """Adds clues until one solution is left, then drops about the share `pruned` of those that are spare."""
        clues = list(start)
        while rival := self._rival(clues):
            while (clue := self.true_clue()).holds(rival):
                pass
            clues.append(clue)
        for clue in clues[:]:
            rest = [other for other in clues if other != clue]
            if self.rng.random() < pruned and not self._rival(rest):
                clues = rest
        self.rng.shuffle(clues)
        return Puzzle(self.blank.categories, tuple(clues))

    def any_clue(self) -> Clue:
        kind, first = self.rng.choice(self.kinds), self.rng.choice(self.items)
        if kind in ABOUT_A_HOUSE:
            return Clue(kind, first, FIRST_HOUSE + self.rng.randrange(self.blank.houses))
        return Clue(kind, first, self.rng.choice(self.items))

    def true_clue(self) -> Clue:
        while not (clue := self.any_clue()).holds(self.places) or clue.first == clue.second:
            pass
        return clue

    def _rival(self, clues: list[Clue]) -> list[int] | None:
        """Another solution, if the clues allow one."""
        solutions = Puzzle(self.blank.categories, tuple(clues)).solutions()
        return next((other for other in solutions if any(other[i] != self.places[i] for i in self.items)), None)
