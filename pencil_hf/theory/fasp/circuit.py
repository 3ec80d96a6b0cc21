"""Lowers a program to a circuit of single numbers: linear steps folded away, and equal parts merged."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from .graph import Assumption, Attention, Gate, Kind, Length, Linear, Named, Node, Number, Table, Vector, in_order
from .language import Program


@dataclass(frozen=True, eq=False)
class Form:
    """A constant plus a weighted sum of units: what one row of a weight matrix computes."""

    weights: Mapping[Unit, Number] = field(default_factory=dict)
    constant: Number = 0

    @classmethod
    def sum(cls, terms: Iterable[tuple[Number, Form]], constant: Number = 0) -> Form:
        weights: dict[Unit, Number] = {}
        for factor, form in terms:
            constant += factor * form.constant
            for unit, weight in form.weights.items():
                weights[unit] = weights.get(unit, 0) + factor * weight
        return cls({unit: weight for unit, weight in weights.items() if weight}, constant)

    @cached_property
    def expanded(self) -> Form:
        """The same sum, with each store replaced by what it holds."""
        terms = ((w, u.form.expanded if isinstance(u, Store) else Form({u: 1})) for u, w in self.weights.items())
        return Form.sum(terms, self.constant)

    @cached_property
    def identity(self) -> Hashable:
        return frozenset(self.expanded.weights.items()), self.expanded.constant

    @property
    def stage(self) -> int:
        return max((unit.stage for unit in self.weights), default=0)


@dataclass(frozen=True, eq=False)
class Unit:
    """One number. It is ready after `stage`: 0 for the embedding, then odd for attention and even for neurons."""

    stage: int

    @property
    def reads(self) -> tuple[Form, ...]:
        """What its layer must read from the residual stream."""
        return ()


@dataclass(frozen=True, eq=False)
class Column(Unit):
    """A number for each token of the vocabulary."""

    entries: Vector


class Position(Unit):
    """The length n."""


@dataclass(frozen=True, eq=False)
class Neuron(Unit):
    """`up * relu(gate)`."""

    up: Form
    gate: Form

    @property
    def reads(self) -> tuple[Form, ...]:
        return self.up, self.gate


@dataclass(frozen=True, eq=False)
class Head:
    """A way to score positions. Any number of values can be read through it."""

    queries: tuple[Form, ...]
    keys: tuple[Form, ...]
    single: bool


@dataclass(frozen=True, eq=False)
class Average(Unit):
    """The mean of `value` over the positions that `head` scores highest."""

    head: Head
    value: Form

    @property
    def reads(self) -> tuple[Form, ...]:
        return *self.head.queries, *self.head.keys, self.value


@dataclass(frozen=True, eq=False)
class Store(Unit):
    """A sum with a residual dimension of its own, to which each layer adds its share. It costs no depth."""

    form: Form
    kind: Kind = Kind.RATIONAL
    name: str | None = None


class Circuit:
    """A program's `scores` as forms, and its `units`, each after the ones it depends on."""

    def __init__(self, program: Program) -> None:
        self.vocabulary = program.vocabulary
        self._parts: dict[tuple[type, Hashable], Any] = {}
        forms: dict[Node, list[Form]] = {}
        for node in in_order(program.scores.node):
            forms[node] = self._lower(node, [forms[source] for source in node.inputs])
        self.scores = forms[program.scores.node]
        self.units = [part for part in self._parts.values() if isinstance(part, Unit)]

    def _lower(self, node: Node, inputs: list[list[Form]]) -> list[Form]:
        match node:
            case Table():
                if unknown := node.rows.keys() - set(self.vocabulary):
                    raise ValueError(f"The program reads the token {min(unknown)!r}, but gives it no score.")
                rows = (node.rows.get(token, node.default) for token in self.vocabulary)
                return [self._unit(entries, Column(0, entries)) for entries in zip(*rows, strict=True)]
            case Length():
                return [self._unit((), Position(0))]
            case Linear():
                return [
                    Form.sum(((term.weight, inputs[term.input][term.component]) for term in row), offset)
                    for row, offset in zip(node.rows, node.offsets, strict=True)
                ]
            case Gate():
                return [self._neuron(up, gate) for up, gate in zip(*inputs, strict=True)]
            case Attention():
                head = self._head(inputs[0], inputs[1], node.single)
                return [self._average(head, value) for value in inputs[2]]
            case Assumption():
                return [self._store(form, kind, None) for form, kind in zip(inputs[0], node.kinds, strict=True)]
            case Named():
                return [self._store(f, Kind.RATIONAL, name) for f, name in zip(inputs[0], node.names, strict=True)]
        raise TypeError(f"{type(node).__name__} is not a FASP primitive.")

    def _neuron(self, up: Form, gate: Form) -> Form:
        if not gate.weights:
            return Form.sum([(max(gate.constant, 0), up)])
        if not up.weights and not up.constant:
            return up
        return self._unit((up.identity, gate.identity), Neuron(_next_stage([up, gate], parity=0), up, gate))

    def _head(self, queries: list[Form], keys: list[Form], single: bool) -> Head:
        # A product that is the same at every position cannot change which scores highest.
        pairs = [(q, k) for q, k in zip(queries, keys, strict=True) if k.weights and (q.weights or q.constant)]
        head = Head(tuple(q for q, _ in pairs), tuple(k for _, k in pairs), single)
        return self._shared((single, *((q.identity, k.identity) for q, k in pairs)), head)

    def _average(self, head: Head, value: Form) -> Form:
        if not value.weights:
            return value
        stage = _next_stage([*head.queries, *head.keys, value], parity=1)
        return self._unit((head, value.identity), Average(stage, head, value))

    def _store(self, form: Form, kind: Kind, name: str | None) -> Form:
        if name is None and not form.weights:
            return form
        return self._unit((form.identity, kind, name), Store(form.stage, form, kind, name))

    def _unit(self, identity: Hashable, unit: Unit) -> Form:
        return Form({self._shared(identity, unit): 1})

    def _shared[Part: Unit | Head](self, identity: Hashable, part: Part) -> Part:
        return self._parts.setdefault((type(part), identity), part)


def _next_stage(forms: Sequence[Form], parity: int) -> int:
    stage = max(form.stage for form in forms) + 1
    return stage if stage % 2 == parity else stage + 1
