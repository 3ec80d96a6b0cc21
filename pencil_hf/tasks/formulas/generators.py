"""Seeded random formulas: the paper's, and a wider range of the kind that users bring."""

from itertools import combinations
from random import Random

from .formula import EXISTS, FOR_ALL, MAX_VARIABLES, Formula


def paper_sat(rng: Random, size: int) -> Formula:
    """floor(4.3 n) clauses of three variables: by a coin, planted to be satisfiable, or random and unsatisfiable."""
    check_size(size, 3)
    count = 43 * size // 10
    if rng.random() < 0.5:
        return Formula.of(planted(rng, size, [3] * count))
    while (formula := Formula.of(random_clause(rng, size, 3) for _ in range(count))).value():
        pass
    return formula


def paper_qbf(rng: Random, size: int) -> Formula:
    """Each existential is an AND or an OR of the universals before it; half the formulas are then broken."""
    check_size(size, 2)
    kinds = [FOR_ALL, EXISTS, *rng.choices([FOR_ALL, EXISTS], k=size - 2)]
    rng.shuffle(kinds)
    prefix = list(zip(kinds, rng.sample(range(1, size + 1), size), strict=True))
    clauses = _definitions(rng, prefix)[: 2 * size]
    clauses += [_tautology(rng, size) for _ in range(2 * size - len(clauses))]
    if rng.random() < 0.5:
        while Formula.of(clauses, prefix).value():
            clause = rng.choice(clauses)
            clause[rng.randrange(len(clause))] = signed(rng, rng.randint(1, size))
    for _ in range(rng.randint(0, 3)):
        clauses.append(_tautology(rng, size) if rng.random() < 0.6 else random_clause(rng, size, rng.randint(2, 3)))
    rng.shuffle(clauses)
    return Formula.of(clauses, prefix)


def varied_sat(rng: Random, size: int) -> Formula:
    """Any widths and counts up to 100 clauses, with units, repeats, empty clauses and sparse variable numbers."""
    return _sparse(rng, Formula.of(_varied_clauses(rng, size, most=100)))


def varied_qbf(rng: Random, size: int) -> Formula:
    """Varied clauses, up to 60, under any prefix, with free variables. Many are true, which random ones seldom are."""
    share = rng.choice([0.0, 0.2, 0.3, 0.5, 0.5, 0.7])
    order = rng.sample(range(1, size + 1), size)
    prefix = [(FOR_ALL if rng.random() < share else EXISTS, variable) for variable in order]
    clauses = _varied_clauses(rng, size, most=60)
    if rng.random() < 0.7:
        kept: list[list[int]] = []
        for clause in clauses + _varied_clauses(rng, size, most=60):
            if len(kept) < len(clauses) and Formula.of([*kept, clause], prefix).value():
                kept.append(clause)
        clauses = kept + clauses[len(kept) :][: rng.choice([0, 0, 1, 2])]
    return _sparse(rng, Formula.of(clauses, prefix[rng.choice([0, 0, 0, 1, 2]) :]))


def check_size(size: int, least: int) -> None:
    if not least <= size <= MAX_VARIABLES:
        raise ValueError(f"these formulas have from {least} up to {MAX_VARIABLES} variables, not {size}")


def _varied_clauses(rng: Random, size: int, most: int) -> list[list[int]]:
    check_size(size, 1)
    kind = rng.random()
    if kind < 0.3 and size >= 3:  # near the threshold at which random 3-SAT is hardest
        return [random_clause(rng, size, 3) for _ in range(min(most, round(size * rng.uniform(3.8, 5.2))))]
    if kind < 0.38 and size >= 4:
        return _pigeonholes(rng, size)[:most]
    count = rng.randint(0, min(most, rng.choice([2, 4, 8, 16]) * size))
    if kind < 0.41:  # as long as prompts get
        count = rng.randint(0, 50)
        return [[signed(rng, rng.randint(1, size)) for _ in range(rng.randint(size, 5 * size))] for _ in range(count)]
    widest = rng.choice([2, 3, 3, 4, 4, 5, 7, 10, size])
    narrowest = rng.choice([1, 1, 2, 2, 3, rng.randint(1, widest)])
    widths = [rng.randint(min(narrowest, widest), widest) for _ in range(count)]
    if kind < 0.55:
        return planted(rng, size, widths)
    if kind < 0.7:
        clauses = [[signed(rng, rng.randint(1, size)) for _ in range(width)] for width in widths]
    else:
        clauses = [random_clause(rng, size, width) for width in widths]
    if kind > 0.9:  # units falsify wide clauses, which are then read to their ends
        clauses = [[literal] for literal in random_clause(rng, size, rng.randint(1, size))] + clauses
        units = [clause[0] for clause in clauses if len(clause) == 1]
        clauses = [c if len(c) == 1 else [-x if x in units and rng.random() < 0.9 else x for x in c] for c in clauses]
    if rng.random() < 0.06:
        clauses.insert(rng.randint(0, len(clauses)), [])
    return clauses[:most]


def _pigeonholes(rng: Random, size: int) -> list[list[int]]:
    """At least one of each row and at most one of each column, as encodings of real problems have."""
    holes = rng.randint(2, int(size**0.5))
    rows = [list(range(start, start + holes)) for start in range(1, size - holes + 2, holes)]
    rows = rows[: rng.randint(holes, holes + 1)]
    pairs = [[-a, -b] for column in zip(*rows, strict=True) for a, b in combinations(column, 2)]
    clauses = pairs + rows if rng.random() < 0.5 else rows + pairs
    return [clause for clause in clauses if rng.random() < 0.97]


def _definitions(rng: Random, prefix: list[tuple[str, int]]) -> list[list[int]]:
    clauses, universals = [], []
    for kind, variable in prefix:
        if kind == FOR_ALL:
            universals.append(variable)
            continue
        # An OR is an AND with every sign flipped.
        output = signed(rng, variable) if universals else variable
        inputs = [signed(rng, universal) for universal in universals]
        clauses += [[-output, literal] for literal in inputs] + [[*(-literal for literal in inputs), output]]
    return clauses


def planted(rng: Random, size: int, widths: list[int]) -> list[list[int]]:
    solution = set(random_clause(rng, size, size))
    clauses = []
    for width in widths:
        while solution.isdisjoint(clause := random_clause(rng, size, width)):
            pass
        clauses.append(clause)
    return clauses


def _tautology(rng: Random, size: int) -> list[int]:
    literal = signed(rng, rng.randint(1, size))
    return [literal, -literal, *random_clause(rng, size, rng.randint(0, 1))]


def random_clause(rng: Random, size: int, width: int) -> list[int]:
    return [signed(rng, variable) for variable in rng.sample(range(1, size + 1), min(width, size))]


def signed(rng: Random, variable: int) -> int:
    return variable if rng.random() < 0.5 else -variable


def _sparse(rng: Random, formula: Formula) -> Formula:
    step = rng.choice([1, 1, 7])
    clauses = [[literal * step for literal in clause] for clause in formula.clauses]
    return Formula.of(clauses, ((kind, variable * step) for kind, variable in formula.prefix))
