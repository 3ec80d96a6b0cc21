"""The kinds of formula that a model trains on besides the paper's: random ones of every shape, and encodings.

They go a tenth past the stated limits on clauses and literals, so that the limits are no edge to the model.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate, combinations, pairwise, product
from math import prod
from random import Random

from .formula import EXISTS, FOR_ALL, Formula
from .generators import check_size, planted, random_clause, signed, varied_qbf, varied_sat
from .stepwise import SAYABLE_LITERALS

Clauses = list[list[int]]
Kinds = dict[str, Callable[[Random, int], Formula]]


def _count(rng: Random, most: int) -> int:
    """Any number of clauses, and often nearly the most."""
    return rng.randint(most * 4 // 5 if rng.random() < 0.4 else 0, most)


def _any_shape(rng: Random, size: int, most: int) -> Clauses:
    widths = [rng.randint(1, rng.choice([3, 5, size])) for _ in range(rng.randint(1, 4))]
    widths = rng.choices(widths, k=_count(rng, most))
    return planted(rng, size, widths) if rng.random() < 0.6 else [random_clause(rng, size, w) for w in widths]


def _threshold(rng: Random, size: int, most: int) -> Clauses:
    """As many clauses as make random formulas hardest."""
    width, ratio = rng.choice([(2, 1.3), (3, 4.4), (3, 4.4), (3, 5.5), (4, 10)])
    return [random_clause(rng, size, width) for _ in range(round(size * ratio * rng.uniform(0.8, 1.2)))]


def _wide(rng: Random, size: int, most: int) -> Clauses:
    """Wide clauses whose literals are mostly false, so that they are read to their ends."""
    facts, agreeing = random_clause(rng, size, size), rng.choice([0.03, 0.1, 0.3, 0.5])
    narrowest = rng.randint((size + 2) // 3, size)
    clauses = []
    for _ in range(_count(rng, most)):
        clause = [x if rng.random() < agreeing else -x for x in rng.sample(facts, rng.randint(narrowest, size))]
        clause[0] = clause[0] if clause[0] in facts else -clause[0]
        clauses.append(clause)
    return [[fact] for fact in facts[: rng.choice([0, rng.randint(0, size)])]] + clauses


def _repeats(rng: Random, size: int, most: int) -> Clauses:
    """A few clauses many times over, some always true: only their numbers tell them apart."""
    few = planted(rng, size, [rng.randint(1, 4) for _ in range(rng.randint(1, size))])
    few += [[v, -v, *random_clause(rng, size, rng.randint(0, 3))] for v in range(1, size + 1) if rng.random() < 0.15]
    return rng.choices(few, k=_count(rng, most))


def _grid(rng: Random, size: int) -> Clauses:
    columns = rng.randint(1, min(size, 6)) if rng.random() < 0.4 else min(size, rng.randint(2, 4))
    return [list(range(start, start + columns)) for start in range(1, size - columns + 2, columns)]


def _at_most_one(variables: list[int]) -> Clauses:
    return [[-a, -b] for a, b in combinations(variables, 2)]


def _matching(rng: Random, size: int, most: int) -> Clauses:
    """Pigeons and holes, of any numbers."""
    rows = _grid(rng, size)
    clauses = rows + [clause for column in zip(*rows, strict=True) for clause in _at_most_one(list(column))]
    return clauses + [clause for row in rows for clause in _at_most_one(row)] * (rng.random() < 0.3)


def _colouring(rng: Random, size: int, most: int) -> Clauses:
    nodes, density, single = _grid(rng, size), rng.uniform(0.2, 1), rng.random() < 0.5
    clauses = [clause for node in nodes for clause in [node, *_at_most_one(node) * single]]
    edges = [edge for edge in combinations(nodes, 2) if rng.random() < density]
    return clauses + [[-a, -b] for first, second in edges for a, b in zip(first, second, strict=True)]


def _parity(rng: Random, size: int, most: int) -> Clauses:
    clauses, width = [], rng.randint(2, 4)
    for _ in range(rng.randint(1, size + 2)):
        variables, odd = rng.sample(range(1, size + 1), min(size, width)), rng.choice([1, -1])
        for signs in product([1, -1], repeat=len(variables)):
            clauses += [[sign * v for sign, v in zip(signs, variables, strict=True)]] * (prod(signs) == odd)
    return clauses


def _implications(rng: Random, size: int, most: int) -> Clauses:
    """A chain, and Horn clauses along it."""
    clauses = [[-a, b] for a, b in pairwise(range(1, size + 1))]
    if rng.random() < 0.3:
        clauses = [both for a, b in clauses for both in ([a, b], [-a, -b])]
    for _ in range(rng.choice([0, _count(rng, most - size)])):
        *body, head = sorted(rng.sample(range(1, size + 1), min(size, rng.randint(2, 5))))
        clauses.append([*(-v for v in body), head])
    return [[1]] * (rng.random() < 0.6) + clauses + [[-size]] * (rng.random() < 0.4)


def _circuit(rng: Random, size: int, most: int) -> Clauses:
    """AND and OR gates, each with a variable of its own."""
    clauses = []
    for gate in range(rng.randint(2, 2 + size // 2), size + 1):
        output, inputs = signed(rng, gate), random_clause(rng, gate - 1, rng.choice([1, 2, 2, 2, 3, 5]))
        clauses += [[-output, x] for x in inputs] + [[output, *(-x for x in inputs)]]
    return clauses + [[x] for x in random_clause(rng, size, rng.randint(0, 3))]


def _counting(rng: Random, size: int, most: int) -> Clauses:
    """Every clause of some widths and signs over a few variables, in order."""
    clauses: Clauses = []
    while len(clauses) < most // 2:
        variables = sorted(rng.sample(range(1, size + 1), rng.randint(1, min(size, 9))))
        if rng.random() < 0.25:
            clauses += [list(clause) for clause in product(*((v, -v) for v in variables[:6]))][rng.randint(0, 1) :]
        else:
            sign, width = rng.choice([1, -1]), rng.randint(min(2, len(variables)), len(variables))
            clauses += [[sign * v for v in chosen] for chosen in combinations(variables, width)]
    return clauses


def _sparse(rng: Random, size: int, most: int) -> Clauses:
    """Clauses that hardly meet, so that the search goes deep."""
    literals, width = random_clause(rng, size, size), rng.randint(1, rng.choice([2, 4, size]))
    return [literals[start : start + width] for start in range(0, size, rng.choice([1, width]))]


def _disguised(rng: Random, size: int, most: int, clauses: Clauses) -> Clauses:
    """Sometimes with more clauses, other names, other signs or another order, as different encoders write them."""
    if rng.random() < 0.25:
        clauses = [clause for clause in clauses if rng.random() < 0.9]
    if rng.random() < 0.25 and (room := _count(rng, most) - len(clauses)) > 0:
        more = planted(rng, size, rng.choices([3, 4, 6], k=room))
        more = rng.choices(clauses, k=room) if clauses and rng.random() < 0.5 else more
        clauses = clauses + more if rng.random() < 0.5 else more + clauses
    names = list(range(1, size + 1))
    if rng.random() < 0.4:
        rng.shuffle(names)
    names = rng.choice([names, names, [-v for v in names], [signed(rng, v) for v in names]])
    clauses = [[names[x - 1] if x > 0 else -names[-x - 1] for x in clause] for clause in clauses[:most]]
    by_variable = sorted(clauses, key=lambda clause: sorted(map(abs, clause)))
    clauses = rng.choice([clauses, clauses, clauses[::-1], by_variable, rng.sample(clauses, len(clauses))])
    if rng.random() < 0.02:
        clauses[-1:] = [[]]
    totals = accumulate(map(len, clauses))
    return [clause for clause, total in zip(clauses, totals, strict=True) if total <= SAYABLE_LITERALS]


def _sat(family: Callable[[Random, int, int], Clauses], rng: Random, size: int, most: int = 110) -> Formula:
    check_size(size, 1)
    return Formula.of(_disguised(rng, size, most, family(rng, size, most)))


def _qbf(family: Callable[[Random, int, int], Clauses], rng: Random, size: int) -> Formula:
    """A random prefix nearly always makes a formula false, so most universals are kept only where it stays true."""
    clauses = _sat(family, rng, size, most=66).clauses
    order = rng.sample(range(1, size + 1), size) if rng.random() < 0.6 else range(1, size + 1)
    kinds, careless = dict.fromkeys(order, EXISTS), rng.choice([0, 0, 0.1, 0.3, 1])
    for variable in rng.sample(order, rng.randint(0, size)):
        if rng.random() < careless or Formula.of(clauses, _prefix(kinds | {variable: FOR_ALL})).value():
            kinds[variable] = FOR_ALL
    return Formula.of(clauses, _prefix(kinds))


def false_clauses(rng: Random, size: int) -> Formula:
    """The leaves of a decision tree, so that some clause is false at most assignments. Random wide ones seldom are."""
    order = rng.sample(range(1, size + 1), size)
    inner = rng.randint(min(size, 2), min(size, 5))

    def leaves(path: list[int], free: list[int]) -> Clauses:
        if not free or (path and rng.random() < 0.2):
            # A search tries false first, so the outer variables widen a clause and leave it false.
            outer = rng.sample(order[:-inner], rng.choice([0, rng.randint(0, size - inner)]))
            return [rng.sample(path + outer, len(path + outer))]
        variable, *rest = rng.sample(free, len(free))
        return leaves([*path, variable], rest) + leaves([*path, -variable], rest)

    clauses, share = leaves([], order[-inner:]), rng.choice([0, 0.15, 0.5])
    kept = rng.sample(clauses, min(len(clauses), rng.randint(1, 3 * size)))
    return Formula.of(kept, [(FOR_ALL if rng.random() < share else EXISTS, variable) for variable in order])


def repeated_literals(rng: Random, size: int) -> Formula:
    """`false_clauses`, among true ones that repeat a variable. In those a copy easily loses its place."""
    formula = false_clauses(rng, size)
    clauses = list(formula.clauses)
    for _ in range(rng.randint(1, size + 2)):
        variable, other = rng.randint(1, size), rng.randint(1, size)
        pair = [variable, -variable]
        literals = pair + rng.choices([*pair, *pair, other, -other], k=rng.randint(1, 3))
        clauses.insert(rng.randint(0, len(clauses)), tuple(rng.sample(literals, len(literals))))
    return Formula.of(clauses, formula.prefix)


def like_clauses(rng: Random, size: int) -> Formula:
    """Many clauses over few variables, among which a copy easily loses its place. A few are short, for variety."""
    variables, short = min(size, rng.choice([3, 3, 4, 5])), rng.choice([0.03, 0.1])
    count = rng.randint(3 * variables, 6 * variables)
    return Formula.of(random_clause(rng, variables, 2 if rng.random() < short else 3) for _ in range(count))


def _prefix(kinds: dict[int, str]) -> list[tuple[str, int]]:
    return [(kind, variable) for variable, kind in kinds.items()]


FAMILIES = {
    "any shape": _any_shape,
    "threshold": _threshold,
    "wide": _wide,
    "repeats": _repeats,
    "matching": _matching,
    "colouring": _colouring,
    "parity": _parity,
    "implications": _implications,
    "circuit": _circuit,
    "counting": _counting,
    "sparse": _sparse,
}
SAT_KINDS: Kinds = {"mixed": varied_sat, **{name: partial(_sat, family) for name, family in FAMILIES.items()}}
QBF_KINDS: Kinds = {"mixed": varied_qbf, **{name: partial(_qbf, family) for name, family in FAMILIES.items()}}
