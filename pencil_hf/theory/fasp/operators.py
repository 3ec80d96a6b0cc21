"""The derived operators, written in FASP itself. Any Python function from values to values is another one."""

from collections.abc import Iterable, Sequence

from .graph import Attention, Kind
from .language import (
    Constant,
    Operand,
    Value,
    as_value,
    assume,
    attend,
    broadcast,
    concat,
    embed,
    length,
    linear,
    relu,
    require,
    require_same_size,
)

# Local operators: they look at the present position only.


def is_token(*tokens: str) -> Value:
    """Whether the last token is one of `tokens`."""
    return embed(dict.fromkeys(tokens, 1))


def where(condition: Operand, then: Operand, otherwise: Operand) -> Value:
    """`then` where the boolean `condition` holds, else `otherwise`."""
    condition, then, otherwise = broadcast("where", condition, then, otherwise)
    require(Kind.BOOLEAN, "The condition of where", condition)
    return _either(otherwise + (then - otherwise) * condition, then, otherwise)


def maximum(a: Operand, b: Operand) -> Value:
    """The larger of the two."""
    a, b = broadcast("maximum", a, b)
    return _either(a + relu(b - a), a, b)


def minimum(a: Operand, b: Operand) -> Value:
    """The smaller of the two."""
    a, b = broadcast("minimum", a, b)
    return _either(a - relu(a - b), a, b)


def sign(value: Value) -> Value:
    """-1, 0 or 1, for integers."""
    return (value > 0) - (value < 0)


def one_hot(value: Value, choices: Iterable[int]) -> Value:
    """For each of `choices`, whether the integer `value` equals it."""
    if len(value) != 1:
        raise ValueError(f"one_hot needs a value of size 1, but got size {len(value)}.")
    return value == list(choices)


def outer(a: Value, b: Value) -> Value:
    """Every `a[i] * b[j]`, with `j` running fastest. Of two one-hot vectors, it is the one-hot vector of the pair."""
    return concat(*(component * b for component in a))


def lookup(rows: Sequence[Constant], selector: Value) -> Value:
    """The row that the one-hot `selector` picks."""
    if len(rows) != len(selector):
        raise ValueError(f"lookup: the table has {len(rows)} rows, but the selector has size {len(selector)}.")
    vectors = [row if isinstance(row, Sequence) else [row] for row in rows]
    if len({len(vector) for vector in vectors}) > 1:
        raise ValueError("lookup: the rows of the table differ in size.")
    return linear(zip(*vectors, strict=True), selector)


def _either(result: Value, a: Value, b: Value) -> Value:
    return assume(result, list(map(max, a.kinds, b.kinds, strict=True)))


# Operators over the prefix: they look at every position up to the present one.


def seq_avg(value: Operand) -> Value:
    """The mean so far."""
    return attend(0, 0, value)


def seq_sum(value: Operand) -> Value:
    """The sum so far."""
    value = as_value(value)
    return assume(seq_avg(value) * length, [max(kind, Kind.INTEGER) for kind in value.kinds])


def seq_max(value: Value) -> Value:
    """The largest so far, of each component."""
    return concat(*(_at_peak(component, component) for component in value))


def seq_min(value: Value) -> Value:
    """The smallest so far, of each component."""
    return concat(*(_at_peak(-component, component) for component in value))


def _at_peak(key: Value, value: Value) -> Value:
    # Both give the same number, but floating point copies one value exactly, and rounds the mean of many.
    return (attend if key.kinds[0] is Kind.RATIONAL else rightmost)(1, key, value)


def seq_or(value: Value) -> Value:
    """Whether the boolean has held anywhere so far."""
    require(Kind.BOOLEAN, "seq_or", value)
    return seq_max(value)


def seq_and(value: Value) -> Value:
    """Whether the boolean has held everywhere so far."""
    require(Kind.BOOLEAN, "seq_and", value)
    return seq_min(value)


def rightmost(query: Operand, key: Operand, value: Operand) -> Value:
    """Like `attend` for integer queries and keys, but takes the latest of the best positions, and not their mean."""
    query, key, value = as_value(query), as_value(key), as_value(value)
    require_same_size("rightmost", query=query, key=key)
    require(Kind.INTEGER, "The score of rightmost", query, key)
    # Position j scores n * (query . key) + j. Unequal products are n or more apart, and positions less than n.
    query, key = concat(query * length, 1), concat(key, length)
    return Value(Attention((query.node, key.node, value.node), single=True), value.kinds)


def latest(value: Operand, *, when: Value) -> Value:
    """`value` at the latest position where the boolean `when` held, or at the present one if it never did."""
    require(Kind.BOOLEAN, "The condition of latest", when)
    return rightmost(1, when, value)


def rightmost_best_match(query: Operand, key: Operand, value: Operand) -> Value:
    """`value` at the latest of the positions whose integer `key` is nearest to `query`."""
    query, key = as_value(query), as_value(key)
    require_same_size("A match", query=query, key=key)
    return rightmost(concat(2 * query, -1), concat(key, key @ key), value)


def rightmost_exact_match(query: Operand, key: Operand, value: Operand, default: Operand = 0) -> Value:
    """`value` at the latest position whose integer `key` equals `query`, or `default` if there is none."""
    equal = rightmost_best_match(query, key, key) == query
    found = equal if len(equal) == 1 else equal @ ([1] * len(equal)) == len(equal)
    return where(found, rightmost_best_match(query, key, value), default)


is_first = length == 1
"""Whether this is the first position."""

inverse_length = seq_avg(is_first)
"""1/n."""
