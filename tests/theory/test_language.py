"""Each operator, interpreted, against its meaning written in plain Python."""

import operator
import random
from fractions import Fraction

import pytest

from pencil_hf.theory import fasp

ROWS = {"a": (-2, 1, 0, 1), "b": (0, 0, 1, 1), "c": (3, -1, 1, 0), "d": (1, 1, 0, 0), "e": (3, 2, 1, 1)}
X, Y, P, Q = fasp.embed(ROWS)
TOKENS = random.Random(0).choices(list(ROWS), k=25)
COLUMNS = xs, ys, ps, qs = list(zip(*map(ROWS.get, TOKENS), strict=True))


def numbers(value, tokens=TOKENS):
    return [vector[0] if len(vector) == 1 else vector for vector in fasp.evaluate(value, tokens)]


@pytest.mark.parametrize("name", ["add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge"])
def test_arithmetic_and_comparisons(name):
    apply = getattr(operator, name)
    assert numbers(apply(X, Y)) == list(map(apply, xs, ys, strict=True))
    assert numbers(apply(X, 1)) == [apply(x, 1) for x in xs]
    assert numbers(apply(3, X)) == [apply(3, x) for x in xs]
    assert numbers(apply(fasp.concat(X, Y), P)) == [(apply(x, p), apply(y, p)) for x, y, p, _ in map(ROWS.get, TOKENS)]


@pytest.mark.parametrize("apply", [operator.and_, operator.or_, operator.xor])
def test_logic(apply):
    assert numbers(apply(P, Q)) == list(map(apply, ps, qs, strict=True))
    assert numbers(apply(True, ~Q)) == [apply(1, 1 - q) for q in qs]


LOCAL = {
    "abs": (abs(X), lambda x, y, p, q: abs(x)),
    "relu": (fasp.relu(X), lambda x, y, p, q: max(x, 0)),
    "gate": (fasp.gate(Y, X), lambda x, y, p, q: y * max(x, 0)),
    "divide": (X / 3 + 0.1, lambda x, y, p, q: Fraction(x, 3) + Fraction(1, 10)),
    "maximum": (fasp.maximum(X / 2, Y), lambda x, y, p, q: max(x / 2, y)),
    "minimum": (fasp.minimum(X, Y), lambda x, y, p, q: min(x, y)),
    "sign": (fasp.sign(X), lambda x, y, p, q: (x > 0) - (x < 0)),
    "where": (fasp.where(P, X, [7, 8]), lambda x, y, p, q: (x, x) if p else (7, 8)),
    "dot": (fasp.concat(X, Y) @ fasp.concat(Y, Q), lambda x, y, p, q: x * y + y * q),
    "linear": (fasp.linear([[1, 2], [0, -1]], fasp.concat(X, Y)), lambda x, y, p, q: (x + 2 * y, -y)),
    "slice": (fasp.concat(X, Y, P)[::-2], lambda x, y, p, q: (p, x)),
    "one_hot": (fasp.one_hot(X, [3, 0]), lambda x, y, p, q: (x == 3, x == 0)),
    "outer": (fasp.outer(fasp.concat(X, Y), fasp.concat(1, X)), lambda x, y, p, q: (x, x * x, y, x * y)),
    "lookup": (fasp.lookup([5, 6, 7, 8], fasp.one_hot(Y, range(-1, 3))), lambda x, y, p, q: y + 6),
}


@pytest.mark.parametrize("name", LOCAL)
def test_local_operators(name):
    value, meaning = LOCAL[name]
    assert numbers(value) == list(map(meaning, *COLUMNS, strict=True))


def best_positions(scores):
    return [position for position, score in enumerate(scores) if score == max(scores)]


def mean(numbers):
    return Fraction(sum(numbers), len(numbers))


N = fasp.length
PREFIX = {
    "length": (N, lambda x, y, p, q: len(x)),
    "is_first": (fasp.is_first, lambda x, y, p, q: len(x) == 1),
    "inverse_length": (fasp.inverse_length, lambda x, y, p, q: Fraction(1, len(x))),
    "seq_avg": (fasp.seq_avg(X), lambda x, y, p, q: mean(x)),
    "seq_sum": (fasp.seq_sum(X), lambda x, y, p, q: sum(x)),
    "seq_max": (fasp.seq_max(fasp.concat(-X, Y / 3)), lambda x, y, p, q: (-min(x), Fraction(max(y), 3))),
    "seq_min": (fasp.seq_min(X), lambda x, y, p, q: min(x)),
    "seq_or": (fasp.seq_or(P & ~Q), lambda x, y, p, q: any(map(operator.gt, p, q, strict=True))),
    "seq_and": (fasp.seq_and(P | Q), lambda x, y, p, q: all(map(max, p, q, strict=True))),
    "attend": (fasp.attend(Y, X, N), lambda x, y, p, q: 1 + mean(best_positions([y[-1] * k for k in x]))),
    "rightmost": (fasp.rightmost(Y, X, N), lambda x, y, p, q: 1 + best_positions([y[-1] * k for k in x])[-1]),
    "latest": (fasp.latest(N, when=P), lambda x, y, p, q: 1 + best_positions(p)[-1]),
    "best_match": (
        fasp.rightmost_best_match(Y, X, N),
        lambda x, y, p, q: 1 + best_positions([-abs(y[-1] - k) for k in x])[-1],
    ),
    "exact_match": (
        fasp.rightmost_exact_match(fasp.concat(Y, Q), fasp.concat(X, P), N, default=-1),
        lambda x, y, p, q: max((j + 1 for j in range(len(x)) if (x[j], p[j]) == (y[-1], q[-1])), default=-1),
    ),
}


@pytest.mark.parametrize("name", PREFIX)
def test_prefix_operators(name):
    value, meaning = PREFIX[name]
    assert numbers(value) == [meaning(*(column[: end + 1] for column in COLUMNS)) for end in range(len(TOKENS))]


def test_the_earliest_of_equal_scores_is_predicted():
    program = fasp.Program({"a": 0, "b": fasp.is_token("a"), "c": fasp.is_token("a", "b")})
    assert fasp.predict(program, ["a", "b", "c"]) == ["b", "c", "a"]


def test_a_long_program_does_not_recurse():
    value = N
    for _ in range(2000):
        value = value + 1
    assert numbers(value, ["a"]) == [2001]


PAIR, TRIPLE = fasp.concat(X, Y), fasp.concat(X, Y, P)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: PAIR + TRIPLE, ValueError, r"\+ needs operands of one size.* 2 and 3"),
        (lambda: PAIR @ TRIPLE, ValueError, "left has size 2 and right has size 3"),
        (lambda: fasp.attend(PAIR, TRIPLE, X), ValueError, "query has size 2 and key has size 3"),
        (lambda: fasp.rightmost_exact_match(X, PAIR, X), ValueError, "query has size 1 and key has size 2"),
        (lambda: fasp.linear([[1, 2, 3]], PAIR), ValueError, "size 3, but the value has size 2"),
        (lambda: fasp.embed({"a": [1, 2], "b": [1]}), ValueError, "'b' has size 1"),
        (lambda: fasp.lookup([1, 2, 3], PAIR), ValueError, "3 rows"),
        (lambda: PAIR.named("pair", "xyz"), ValueError, "3 labels"),
        (lambda: PAIR[2], IndexError, "no component 2"),
        (lambda: fasp.Program({"a": PAIR}), ValueError, "'a' has size 2"),
        (lambda: fasp.Program({"a b": X}), ValueError, "one word"),
        (lambda: fasp.seq_avg(X) == 1, ValueError, "== works on integers"),
        (lambda: fasp.rightmost(1, X / 2, Y), ValueError, "works on integers"),
        (lambda: P & X, ValueError, "& works on booleans"),
        (lambda: fasp.where(P + Q, X, Y), ValueError, "works on booleans"),
        (lambda: X / Y, ValueError, "only by constants"),
        (lambda: 0 < X < 3, TypeError, "no truth value"),
        (lambda: X == "a", TypeError, "embed for tokens"),
        (lambda: numbers(fasp.assume(X / 2, fasp.Kind.INTEGER), ["a", "c"]), ValueError, "is 3/2 at token 2"),
        (lambda: fasp.assume(X, [fasp.Kind.INTEGER] * 2), ValueError, "size 1, but there are 2 kinds"),
        (lambda: fasp.predict(fasp.Program({"a": 0}), ["z"]), ValueError, "'z' is not in"),
        (lambda: fasp.compile_program(fasp.Program({"a": fasp.is_token("z")})), ValueError, "'z', but gives it no"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
