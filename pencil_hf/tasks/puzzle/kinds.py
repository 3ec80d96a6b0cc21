"""The kinds of puzzle that a model trains on besides the paper's. They go a tenth past the stated limit on clues."""

from collections.abc import Callable, Sequence
from functools import partial
from random import Random

from .generators import Author, any_shape, varied_puzzle
from .puzzle import ABOUT_A_HOUSE, FIRST_HOUSE, RELATIONS, SAYABLE_CLUES, Clue, Puzzle

WEAK = ("not_at", "not_same", "before", "after")
ATTEMPTS = 50


def _count(rng: Random) -> int:
    """Any number of clues, and often nearly the most."""
    return rng.randint(SAYABLE_CLUES * 4 // 5 if rng.random() < 0.25 else 0, SAYABLE_CLUES)


def _true_clues(author: Author, count: int, kinds: Sequence[str] = ()) -> list[Clue]:
    """Each kind comes up as often as it is listed, however seldom a random clue of it is true."""
    rng, clues = author.rng, []
    houses = range(FIRST_HOUSE, FIRST_HOUSE + author.blank.houses)
    for kind in rng.choices(kinds or author.kinds, k=count):
        sides = houses if kind in ABOUT_A_HOUSE else author.items
        tries = (Clue(kind, rng.choice(author.items), rng.choice(sides)) for _ in range(ATTEMPTS))
        if clue := next((clue for clue in tries if clue.holds(author.places) and clue.first != clue.second), None):
            clues.append(clue)
    return clues


def _one_solution(author: Author) -> list[Clue]:
    return list(author.write(pruned=1.0, start=_true_clues(author, len(author.items) * 3 // 4)).clues)


def _few_clues(author: Author) -> list[Clue]:
    return _true_clues(author, author.rng.randint(0, author.rng.choice([3, 12])))


def _any_count(author: Author) -> list[Clue]:
    return _true_clues(author, _count(author.rng))


def _one_kind(author: Author) -> list[Clue]:
    return _true_clues(author, _count(author.rng), [author.rng.choice(list(RELATIONS))])


def _weak(author: Author) -> list[Clue]:
    """Clues that settle little, so that the search goes deep."""
    return _true_clues(author, _count(author.rng), author.rng.sample(WEAK, author.rng.randint(1, 3)))


def _repeats(author: Author) -> list[Clue]:
    few = _true_clues(author, author.rng.randint(1, 8))
    return author.rng.choices(few, k=_count(author.rng)) if few else []


def _few_items(author: Author) -> list[Clue]:
    """All about the same few items, or about one category."""
    rng = author.rng
    few = rng.sample(author.items, rng.randint(1, min(8, len(author.items))))
    author.items = few if rng.random() < 0.6 else list(rng.choice(author.blank.groups))
    return _true_clues(author, _count(rng))


def _contradictory(author: Author) -> list[Clue]:
    """Some clues are random, and some of those relate an item to itself."""
    rng = author.rng
    wild = [author.any_clue() for _ in range(rng.randint(1, rng.choice([3, 15])))]
    wild = [c._replace(second=c.first) if c.kind not in ABOUT_A_HOUSE and rng.random() < 0.1 else c for c in wild]
    return _true_clues(author, rng.randint(0, rng.choice([5, SAYABLE_CLUES - len(wild)]))) + wild


def _many_clues(author: Author) -> list[Clue]:
    rng = author.rng
    kinds = rng.choice([author.kinds, list(RELATIONS), rng.sample(list(RELATIONS), rng.randint(1, 4))])
    return _true_clues(author, rng.randint(SAYABLE_CLUES // 2, SAYABLE_CLUES), kinds)


def _puzzle(family: Callable[[Author], list[Clue]], rng: Random, size: int, square: bool = False) -> Puzzle:
    houses, categories = (size, size) if square else any_shape(rng, size)
    kinds = ["at", *["same"] * rng.randint(0, 6), *rng.choices(list(RELATIONS), k=12)]
    author = Author(rng, houses, categories, kinds)
    if rng.random() < 0.1:  # as people make up a puzzle: with the values listed in their houses' order
        for group in author.blank.groups:
            author.places[group.start : group.stop] = range(houses)
    clues = family(author)[:SAYABLE_CLUES]
    orders = [clues, rng.sample(clues, len(clues)), sorted(clues), sorted(clues, key=lambda clue: clue[1:])]
    return Puzzle(author.blank.categories, tuple(rng.choices(orders, [3, 3, 1, 1])[0]))


FAMILIES = {
    "one solution": _one_solution,
    "few clues": _few_clues,
    "any count": _any_count,
    "one kind": _one_kind,
    "weak": _weak,
    "repeats": _repeats,
    "few items": _few_items,
    "contradictory": _contradictory,
}
KINDS: dict[str, Callable[[Random, int], Puzzle]] = {
    "mixed": varied_puzzle,
    **{name: partial(_puzzle, family) for name, family in FAMILIES.items()},
}


def crowded(rng: Random, size: int) -> Puzzle:
    """Full grids, whose items' latest sets lie among many stale ones. A third are of any kind, lest it be forgotten."""
    if rng.random() < 1 / 3:
        return rng.choice(list(KINDS.values()))(rng, size)
    return _puzzle(rng.choice([_many_clues, _many_clues, _one_solution]), rng, size, square=True)
