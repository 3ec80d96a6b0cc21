"""FASP's definition: each primitive evaluated as written, in rational numbers. It is the compiler's oracle."""

from collections.abc import Sequence
from fractions import Fraction

from .graph import Assumption, Attention, Gate, Kind, Length, Linear, Named, Node, Number, Table, Vector, in_order
from .language import Program, Value


def evaluate(value: Value, tokens: Sequence[str]) -> list[Vector]:
    """`value` on each prefix of `tokens`, exactly."""
    results: dict[Node, list[Vector]] = {}
    for node in in_order(value.node):
        results[node] = _apply(node, [results[source] for source in node.inputs], tokens)
    return results[value.node]


def predict(program: Program, tokens: Sequence[str]) -> list[str]:
    """The token that `program` writes after each prefix of `tokens`."""
    if unknown := set(tokens) - set(program.vocabulary):
        raise ValueError(f"{min(unknown)!r} is not in the program's vocabulary.")
    return [program.vocabulary[scores.index(max(scores))] for scores in evaluate(program.scores, tokens)]


def _apply(node: Node, inputs: list[list[Vector]], tokens: Sequence[str]) -> list[Vector]:
    positions = range(len(tokens))
    match node:
        case Table():
            return [node.rows.get(token, node.default) for token in tokens]
        case Length():
            return [(position + 1,) for position in positions]
        case Linear():
            return [_affine(node, [source[position] for source in inputs]) for position in positions]
        case Gate():
            return [tuple(map(_gate, a, b, strict=True)) for a, b in zip(*inputs, strict=True)]
        case Attention():
            queries, keys, values = inputs
            return [_attend(queries[position], keys[: position + 1], values) for position in positions]
        case Assumption():
            for position, vector in enumerate(inputs[0]):
                for number, kind in zip(vector, node.kinds, strict=True):
                    if Kind.of(number) > kind:
                        raise ValueError(f"A value assumed {kind.name.lower()} is {number} at token {position + 1}.")
            return inputs[0]
        case Named():
            return inputs[0]
    raise TypeError(f"{type(node).__name__} is not a FASP primitive.")


def _affine(node: Linear, inputs: list[Vector]) -> Vector:
    return tuple(
        _simplest(sum((term.weight * inputs[term.input][term.component] for term in row), offset))
        for row, offset in zip(node.rows, node.offsets, strict=True)
    )


def _gate(a: Number, b: Number) -> Number:
    return _simplest(a * max(b, 0))


def _attend(query: Vector, keys: list[Vector], values: list[Vector]) -> Vector:
    scores = [sum(q * k for q, k in zip(query, key, strict=True)) for key in keys]
    top = max(scores)
    best = [values[position] for position, score in enumerate(scores) if score == top]
    return tuple(_simplest(Fraction(sum(column), len(best))) for column in zip(*best, strict=True))


def _simplest(number: Number) -> Number:
    return number.numerator if number.denominator == 1 else number
