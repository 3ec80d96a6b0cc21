"""How long a context can be before rounding in float64 could change a choice.

Rounding matters only where the model picks the highest score: in an attention head, and for the next token. There
it treats scores within a tolerance as tied. That is exact while the rounding error is well below the tolerance, and
the tolerance well below the smallest gap between unequal scores. Both are bounded here, over all inputs.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .circuit import Average, Circuit, Column, Form, Head, Neuron, Position, Store, Unit
from .graph import Kind, Number

ROUNDOFF = 2.0**-53
LONGEST_CONTEXT = 2**20
# Far enough below overflow that masking, padding and multiplying by a zero weight stay finite.
LARGEST_NUMBER = 1e100


class Bound(NamedTuple):
    """What holds of a number at every position of every input up to some length.

    Its exact value is at most `size` in magnitude, and is a multiple of `1 / (denominator * m)` for some whole
    `m <= varying`, which may differ between positions. The computed value is within `error` of it.
    """

    size: float
    denominator: int = 1
    varying: float = 1.0
    error: float = 0.0

    def after(self, roundings: int) -> Bound:
        """The bound once the operations that compute the number have rounded that many times."""
        on_grid = self.varying == 1 and self.denominator.bit_count() == 1 and self.size * self.denominator < 2**53
        if on_grid and not self.error:
            return self
        return self._replace(error=self.error + roundings * ROUNDOFF * (self.size + self.error))


class Precision(NamedTuple):
    """The longest exact context, and the tolerances that are right up to it."""

    context: int
    head_tolerances: dict[Head, float]
    score_tolerance: float


def find_precision(circuit: Circuit, heads: Sequence[Head]) -> Precision:
    """The longest context, up to `LONGEST_CONTEXT`, at which `heads` and the next token's choice are all exact."""
    lengths = range(1, LONGEST_CONTEXT + 1)
    context = bisect_left(lengths, True, key=lambda length: _precision_at(length, circuit, heads) is None)
    precision = _precision_at(context, circuit, heads) if context else None
    if precision is None:
        raise ValueError("This program's numbers are too large or too close for float64, even on a single token.")
    return precision


def _precision_at(context: int, circuit: Circuit, heads: Sequence[Head]) -> Precision | None:
    try:
        bounds = Bounds(circuit.units, context)
        tolerances = {head: bounds.head_tolerance(head) for head in heads}
        return Precision(context, tolerances, bounds.score_tolerance(circuit.scores))
    except ArithmeticError:
        return None


class Bounds:
    """A bound for each unit, over all inputs of up to `context` tokens."""

    def __init__(self, units: Iterable[Unit], context: int) -> None:
        self.context = context
        self.units: dict[Unit, Bound] = {}
        for unit in units:
            bound = self.units[unit] = self._unit(unit)
            if not bound.size + bound.error < LARGEST_NUMBER:
                raise OverflowError

    def head_tolerance(self, head: Head) -> float:
        queries, keys = [self.form(form) for form in head.queries], [self.form(form) for form in head.keys]
        score = _sum([_product(query, key) for query, key in zip(queries, keys, strict=True)])
        # Two scores of one row share their query, but not their key.
        return _tolerance(score, score.varying * math.prod(key.varying for key in keys))

    def score_tolerance(self, scores: Sequence[Form]) -> float:
        sizes, denominators, varying, errors = zip(*map(self.form, scores), strict=True)
        score = Bound(max(sizes), math.lcm(*denominators), error=max(errors))
        return _tolerance(score, math.prod(sorted(varying)[-2:]))

    def _unit(self, unit: Unit) -> Bound:
        match unit:
            case Column():
                entries = set(unit.entries)
                return Bound(max(abs(float(e)) for e in entries), math.lcm(*(e.denominator for e in entries))).after(1)
            case Position():
                return Bound(self.context)
            case Neuron():
                return _product(self.form(unit.up), self.form(unit.gate))
            case Average():
                return self.form(unit.value) if unit.head.single else self._mean(self.form(unit.value))
            case Store():
                bound = self.form(unit.form)._replace(error=self.form(unit.form.expanded).error)
                if unit.kind is Kind.RATIONAL:
                    return bound
                return Bound(1 if unit.kind is Kind.BOOLEAN else bound.size, error=bound.error)
        raise TypeError(f"{type(unit).__name__} is not a unit of a circuit.")

    def form(self, form: Form) -> Bound:
        terms = [_scaled(self.units[unit], weight) for unit, weight in form.weights.items()]
        return _sum([*terms, _constant(form.constant)] if form.constant else terms)

    def _mean(self, value: Bound) -> Bound:
        count = self.context
        total = value._replace(size=value.size * count, error=value.error * count).after(count - 1)
        # Each term may bring a denominator of its own.
        varying = count * value.varying**count if count * math.log2(value.varying) < 512 else math.inf
        return Bound(value.size, value.denominator, varying, total.error / count).after(1)


def _constant(number: Number) -> Bound:
    return Bound(abs(float(number)), number.denominator).after(1)


def _scaled(bound: Bound, weight: Number) -> Bound:
    return bound if abs(weight) == 1 else _product(bound, _constant(weight))


def _product(a: Bound, b: Bound) -> Bound:
    error = a.size * b.error + b.size * a.error + a.error * b.error
    return Bound(a.size * b.size, a.denominator * b.denominator, a.varying * b.varying, error).after(1)


def _sum(terms: Sequence[Bound]) -> Bound:
    """The bound holds for any order of adding, so for any matrix product routine."""
    if not terms:
        return Bound(0)
    sizes, denominators, varying, errors = zip(*terms, strict=True)
    return Bound(sum(sizes), math.lcm(*denominators), math.prod(varying), sum(errors)).after(len(terms) - 1)


def _tolerance(score: Bound, varying: float) -> float:
    """Half the smallest gap. Tied scores must come out closer than that, and others further apart."""
    gap = 1 / (score.denominator * varying)
    error = score.error + ROUNDOFF * score.size  # subtracting the tolerance rounds too
    # A factor of 4 would do. The rest covers second-order terms, and rounding in these bounds themselves.
    if not (5 * error < gap and score.size < LARGEST_NUMBER):
        raise ArithmeticError
    return gap / 2
