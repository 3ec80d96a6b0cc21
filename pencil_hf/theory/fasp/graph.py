"""A FASP program as a graph of primitives: what the language builds, and the interpreter and the compiler read."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from fractions import Fraction
from graphlib import TopologicalSorter
from typing import NamedTuple

Number = int | Fraction
Vector = tuple[Number, ...]


class Kind(IntEnum):
    """What a number is known to be on every input. Each kind includes the ones before it."""

    BOOLEAN = 0
    INTEGER = 1
    RATIONAL = 2

    @classmethod
    def of(cls, number: Number) -> Kind:
        if number in (0, 1):
            return cls.BOOLEAN
        return cls.INTEGER if number.denominator == 1 else cls.RATIONAL


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    inputs: tuple[Node, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Table(Node):
    """The last token's row."""

    rows: Mapping[str, Vector]
    default: Vector


class Length(Node):
    """The number of tokens so far."""


class Term(NamedTuple):
    weight: Number
    input: int
    component: int


@dataclass(frozen=True, eq=False, repr=False)
class Linear(Node):
    """An affine map of the inputs' components. It also serves for constants, concatenation and indexing."""

    rows: tuple[tuple[Term, ...], ...]
    offsets: Vector


class Gate(Node):
    """`a * relu(b)`, component by component."""


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Node):
    """The mean of the values whose key scores highest against the query. `single` says that scores never tie."""

    single: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Assumption(Node):
    """The input, whose kinds are narrower than its primitives show."""

    kinds: tuple[Kind, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Named(Node):
    """The input, with a name for each component."""

    names: tuple[str, ...]


def in_order(root: Node) -> list[Node]:
    """Every node that `root` depends on, each after its inputs."""
    inputs = {}
    pending = [root]
    while pending:
        node = pending.pop()
        if node not in inputs:
            inputs[node] = node.inputs
            pending.extend(node.inputs)
    return list(TopologicalSorter(inputs).static_order())
