"""Test problems across each task's whole stated range, from generators that share no code with those of training.

Every problem is also on the test side of the split, and none comes twice. None is left out for being hard.
"""

from collections.abc import Callable
from itertools import combinations, cycle, islice, permutations, product
from random import Random

from pencil_hf.tasks import TASKS
from pencil_hf.tasks.formulas.formula import Formula
from pencil_hf.tasks.puzzle.puzzle import ABOUT_A_HOUSE, RELATIONS, Puzzle
from pencil_hf.tasks.task import is_test

MOST_LITERALS, MOST_HOUSES, MOST_CLUES = 1000, 6, 50
RENAMINGS = 100


def clause_of(rng: Random, variables: int, width: int) -> list[int]:
    return [rng.choice((-v, v)) for v in rng.sample(range(1, variables + 1), min(width, variables))]


def with_givens(rng: Random, variables: int, clauses: list[list[int]]) -> list[list[int]]:
    """An encoding is one formula, so a few units and missing clauses make it many."""
    for _ in range(min(len(clauses), rng.choice((0, 0, 1, 2)))):
        del clauses[rng.randrange(len(clauses))]
    return clauses + [[literal] for literal in clause_of(rng, variables, rng.randint(0, 2))]


def anywhere(rng: Random, variables: int, most: int) -> list[list[int]]:
    variables, mean = rng.randint(1, variables), rng.uniform(1.5, 10)
    return [clause_of(rng, variables, max(1, round(rng.gauss(mean, mean / 3)))) for _ in range(rng.randint(0, most))]


def at_the_limits(rng: Random, variables: int, most: int) -> list[list[int]]:
    """All the variables, and all the clauses or all the literals."""
    width = rng.choice((2, 3, 3, 4, 5, 10, variables))
    return [clause_of(rng, variables, width) for _ in range(min(most, MOST_LITERALS // width))]


def tiny(rng: Random, variables: int, most: int) -> list[list[int]]:
    """Few variables or few clauses. Literals may repeat or clash, and a clause may be empty."""
    variables, count = rng.choice([(rng.randint(1, 3), rng.randint(0, most)), (variables, rng.randint(0, 4))])
    widths = rng.choices(range(9), (0.1, 2, 4, 4, 4, 2, 1, 1, 1), k=count)
    return [[clause_of(rng, variables, 1)[0] for _ in range(width)] for width in widths]


def power_law(rng: Random, variables: int, most: int) -> list[list[int]]:
    """A few variables stand in most clauses, as in industrial formulas."""
    names = rng.sample(range(1, variables + 1), rng.randint(3, variables))
    weights = [1 / rank for rank in range(1, len(names) + 1)]
    clauses = (rng.choices(names, weights, k=rng.randint(2, 5)) for _ in range(rng.randint(1, most)))
    return [[rng.choice((-v, v)) for v in dict.fromkeys(clause)] for clause in clauses]


def pigeons(rng: Random, variables: int, most: int) -> list[list[int]]:
    holes = rng.randint(1, 5)
    birds = range(rng.randint(1, variables // holes))
    clauses = [[bird * holes + hole + 1 for hole in range(holes)] for bird in birds]
    clauses += [[-a * holes - h, -b * holes - h] for h in range(1, holes + 1) for a, b in combinations(birds, 2)]
    return with_givens(rng, len(birds) * holes, clauses)


def queens(rng: Random, variables: int, most: int) -> list[list[int]]:
    rows = rng.randint(2, 4)
    cells = dict(enumerate(product(range(rows), range(rng.randint(2, variables // rows))), 1))
    clauses = [[v for v, (y, _) in cells.items() if y == row] for row in range(rows)]
    for (a, (y, x)), (b, (j, i)) in combinations(cells.items(), 2):
        clauses += [[-a, -b]] * (y == j or x == i or abs(y - j) == abs(x - i))
    return with_givens(rng, len(cells), clauses)


def progressions(rng: Random, variables: int, most: int) -> list[list[int]]:
    """Van der Waerden's problem: two colours, and no long arithmetic progression in either."""
    count, clauses = rng.randint(4, variables), []
    for sign in (1, -1):
        length = rng.randint(3, 5)
        runs = (range(start, count + 1, step)[:length] for start in range(1, count) for step in range(1, count))
        clauses += [[sign * v for v in run] for run in runs if len(run) == length]
    return with_givens(rng, count, clauses)


def orderings(rng: Random, variables: int, most: int) -> list[list[int]]:
    """A strict order in which nothing is least."""
    things = range(rng.randint(3, 5 if variables >= 20 else 4))
    less = {pair: v for v, pair in enumerate(permutations(things, 2), 1)}
    clauses = [[-less[a, b], -less[b, c], less[a, c]] for a, b, c in permutations(things, 3)]
    clauses += [[-less[a, b], -less[b, a]] for a, b in combinations(things, 2)]
    return with_givens(rng, len(less), clauses + [[less[a, b] for a in things if a != b] for b in things])


def tseitin(rng: Random, variables: int, most: int) -> list[list[int]]:
    """Each node of a graph has an odd or an even number of true edges."""
    nodes = range(rng.randint(3, variables * 2 // 3))
    edges = [rng.sample(nodes, 2) for _ in range(len(nodes) * 3 // 2)]
    clauses = []
    for node in nodes:
        own, charge = [v for v, edge in enumerate(edges, 1) if node in edge], rng.randrange(2)
        clauses += [list(c) for c in product(*((v, -v) for v in own)) if own and sum(x < 0 for x in c) % 2 == charge]
    return clauses


def two_blocks(rng: Random) -> Formula:
    """Chen and Interian's random model: each clause has so many universals and so many existentials."""
    outer, inner, widths = rng.randint(1, 6), rng.randint(2, 6), (rng.randint(1, 2), rng.randint(2, 3))
    clauses = [
        clause_of(rng, outer, widths[0]) + [x + outer if x > 0 else x - outer for x in clause_of(rng, inner, widths[1])]
        for _ in range(rng.randint(1, 60))
    ]
    return Formula.of(clauses, [("a" if v <= outer else "e", v) for v in range(1, outer + inner + 1)])


def copying(rng: Random) -> Formula:
    """Each existential has to copy or negate a universal, which it can only if that comes first."""
    pairs = rng.randint(1, 6)
    prefix = [("a" if v <= pairs else "e", v) for v in range(1, 2 * pairs + 1)]
    prefix = rng.choice([prefix, sorted(prefix, key=lambda q: (q[1] - 1) % pairs), rng.sample(prefix, len(prefix))])
    copies = [(v, rng.choice((1, -1)) * (v + pairs)) for v in range(1, pairs + 1)]
    return Formula.of([clause for a, b in copies for clause in ([a, -b], [-a, b])], prefix)


def quantified(family: Callable, rng: Random) -> Formula:
    formula, share = Formula.of(family(rng, 12, 60)), rng.choice((0.1, 0.2, 0.5))
    names = [v for _, v in formula.closed_prefix()]
    prefix = [("a" if rng.random() < share else "e", v) for v in rng.sample(names, len(names))]
    return Formula.of(formula.clauses, prefix[rng.choice((0, 0, 1)) :])


class Street:
    """A shape, and every clue about it, by kind and by whether it holds of one solution."""

    def __init__(self, rng: Random, houses: int = 0, categories: int = 0) -> None:
        self.rng, self.houses = rng, houses or rng.randint(1, MOST_HOUSES)
        self.names = "ABCDEF"[: categories or rng.randint(1, MOST_HOUSES)]
        place = {f"{name}{house}": house for name in self.names for house in range(1, self.houses + 1)}
        numbers = {house: house for house in range(1, self.houses + 1)}
        self.clues: dict[bool, dict[str, list]] = {True: {}, False: {}}
        for kind, holds in RELATIONS.items():
            for (a, here), (b, there) in product(place.items(), (numbers if kind in ABOUT_A_HOUSE else place).items()):
                if a != b:
                    self.clues[holds(here, there)].setdefault(kind, []).append([kind, a, b])

    def some(self, count: int, true: bool = True, kinds: list[str] | None = None) -> list[list]:
        kinds = [kind for kind in kinds or RELATIONS if kind in self.clues[true]]
        return [self.rng.choice(self.clues[true][self.rng.choice(kinds)]) for _ in range(count if kinds else 0)]

    def puzzle(self, clues: list[list]) -> Puzzle:
        """The values are listed in a random order, so that it does not give the solution away."""
        values = {name: [f"{name}{house + 1}" for house in range(self.houses)] for name in self.names}
        categories = {name: self.rng.sample(row, len(row)) for name, row in values.items()}
        return TASKS["puzzle"].from_record({"categories": categories, "clues": clues})

    def held_out(self, clues: list[list]) -> Puzzle:
        """Lists the values anew until the puzzle is a test problem, which is quicker than making another."""
        for _ in range(RENAMINGS):
            if is_test((puzzle := self.puzzle(clues)).fingerprint()):
                break
        return puzzle


def puzzle_with(clues: Callable[[Street, Random], list[list]], *shape: int) -> Callable[[Random], Puzzle]:
    def make(rng: Random) -> Puzzle:
        street = Street(rng, *shape)
        return street.held_out(clues(street, rng))

    return make


def minimal(street: Street, rng: Random) -> list[list]:
    """One solution and no spare clue, as in ZebraLogic."""

    def is_unique(clues: list[list]) -> bool:
        return len(list(islice(street.puzzle(clues).solutions(troubled_first=True), 2))) == 1

    while not is_unique(clues := street.some(MOST_CLUES, kinds=[*RELATIONS, *["same"] * 5, "left", "at"])):
        pass
    for index in reversed(range(len(clues))):
        if is_unique(rest := clues[:index] + clues[index + 1 :]):
            clues = rest
    return clues


def one_false(street: Street, rng: Random) -> list[list]:
    clues = street.some(rng.randrange(MOST_CLUES)) + street.some(1, true=False)
    return rng.sample(clues, len(clues))


def repeated(street: Street, rng: Random) -> list[list]:
    return (street.some(rng.randint(1, 10)) * rng.randint(2, 25))[:MOST_CLUES]


FORMULAS = [anywhere, at_the_limits, tiny, power_law, pigeons, queens, progressions, orderings, tseitin]
FAMILIES: dict[str, dict[str, Callable]] = {
    "sat": {f.__name__: lambda rng, f=f: Formula.of(f(rng, 20, 100)) for f in FORMULAS},
    "qbf": {f.__name__: lambda rng, f=f: quantified(f, rng) for f in FORMULAS}
    | {"two_blocks": two_blocks, "copying": copying},
    "puzzle": {
        "anywhere": puzzle_with(lambda street, rng: street.some(rng.randint(0, MOST_CLUES))),
        "at_the_limits": puzzle_with(lambda street, rng: street.some(MOST_CLUES), MOST_HOUSES, MOST_HOUSES),
        "few_clues": puzzle_with(lambda street, rng: street.some(rng.randint(0, 5))),
        "one_kind": puzzle_with(lambda s, rng: s.some(rng.randint(1, MOST_CLUES), kinds=[rng.choice([*RELATIONS])])),
        "repeated": puzzle_with(repeated),
        "one_false": puzzle_with(one_false),
        "minimal": puzzle_with(minimal),
    },
}
SIX_BY_SIX = {"minimal": puzzle_with(minimal, MOST_HOUSES, MOST_HOUSES)}


def unseen_problems(name: str, count: int, seed: int = 0, families: dict | None = None) -> list[tuple[str, object]]:
    """Problems with the names of their families, which take turns."""
    task, rng, found = TASKS[name], Random(f"unseen {name} {seed}"), {}
    for family, make in islice(cycle((families or FAMILIES[name]).items()), count):
        while True:
            problem = make(rng)
            try:
                task.styles["stepwise"].check(problem)
            except ValueError:
                continue
            if is_test(key := task.fingerprint(problem)) and key not in found:
                break
        found[key] = family, problem
    return list(found.values())
