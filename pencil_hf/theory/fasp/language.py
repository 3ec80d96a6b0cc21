"""FASP's values and primitives. A value is a function from a token sequence to a vector."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from numbers import Integral, Real

from .graph import Assumption, Attention, Gate, Kind, Length, Linear, Named, Node, Number, Table, Term, Vector

type Scalar = float | Fraction
type Constant = Scalar | Sequence[Scalar]
type Operand = Value | Constant

END = "<|endoftext|>"


class Value:
    """A vector for every token sequence.

    Operators work component by component, and a value of size 1 stands for any size. Numbers and lists of numbers
    are constant values. Comparisons take integers; `&`, `|`, `^` and `~` take booleans, which are 0 and 1.
    """

    def __init__(self, node: Node, kinds: Iterable[Kind]) -> None:
        self.node = node
        self.kinds = tuple(kinds)
        if not self.kinds:
            raise ValueError("A value needs at least one component.")

    def named(self, name: str, labels: Iterable[object] | None = None) -> Value:
        """The same value, which the compiled model keeps in residual dimensions called `name` or `name[label]`."""
        if labels is None and len(self) == 1:
            return Value(Named((self.node,), (name,)), self.kinds)
        names = tuple(f"{name}[{label}]" for label in (range(len(self)) if labels is None else labels))
        if len(names) != len(self):
            raise ValueError(f"{name} has size {len(self)}, but {len(names)} labels.")
        return Value(Named((self.node,), names), self.kinds)

    def __repr__(self) -> str:
        return f"<FASP value of size {len(self)}, {max(self.kinds).name.lower()}>"

    def __bool__(self) -> bool:
        raise TypeError("A FASP value has no truth value in Python. Use &, |, ~, where, minimum and maximum.")

    def __len__(self) -> int:
        return len(self.kinds)

    def __iter__(self) -> Iterator[Value]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int | slice) -> Value:
        if isinstance(index, int) and not -len(self) <= index < len(self):
            raise IndexError(f"A value of size {len(self)} has no component {index}.")
        chosen = range(len(self))[index] if isinstance(index, slice) else [index % len(self)]
        return _affine([self], [[Term(1, 0, component)] for component in chosen])

    def __add__(self, other: Operand) -> Value:
        both = broadcast("+", self, other)
        return _affine(both, [[Term(1, 0, index), Term(1, 1, index)] for index in range(len(both[0]))])

    def __neg__(self) -> Value:
        return self * -1

    def __sub__(self, other: Operand) -> Value:
        a, b = broadcast("-", self, other)
        return a + -b

    def __rsub__(self, other: Operand) -> Value:
        return as_value(other) - self

    def __mul__(self, other: Operand) -> Value:
        other = as_value(other)
        a, b = broadcast("*", self, other)
        for factor, rest in (other, a), (self, b):
            if weights := _constant(factor):
                return _affine([rest], [[Term(weights[i % len(weights)], 0, i)] for i in range(len(rest))])
        for factor, rest in (other, a), (self, b):
            if factor is length or max(factor.kinds) is Kind.BOOLEAN:  # never negative, so one gate is enough
                return gate(rest, factor)
        return gate(a, b) - gate(a, -b)

    def __truediv__(self, other: Operand) -> Value:
        divisors = _constant(as_value(other))
        if not divisors or 0 in divisors:
            raise ValueError("FASP divides only by constants other than 0. For 1/n, multiply by inverse_length.")
        return self * [1 / Fraction(divisor) for divisor in divisors]

    def __matmul__(self, other: Operand) -> Value:
        other = as_value(other)
        require_same_size("@", left=self, right=other)
        if weights := _constant(other):
            return linear([weights], self)
        return linear([[1] * len(self)], self * other)

    def __abs__(self) -> Value:
        return relu(self) + relu(-self)

    def __ge__(self, other: Operand) -> Value:
        difference = _difference(">=", self, other)
        return assume(relu(difference + 1) - relu(difference), Kind.BOOLEAN)

    def __gt__(self, other: Operand) -> Value:
        return _difference(">", self, other) >= 1

    def __le__(self, other: Operand) -> Value:
        return -_difference("<=", self, other) >= 0

    def __lt__(self, other: Operand) -> Value:
        return -_difference("<", self, other) >= 1

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        difference = _difference("==", self, other)
        return assume((difference >= 0) - (difference >= 1), Kind.BOOLEAN)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return ~(_difference("!=", self, other) == 0)

    def __invert__(self) -> Value:
        require(Kind.BOOLEAN, "~", self)
        return assume(1 - self, Kind.BOOLEAN)

    def __and__(self, other: Operand) -> Value:
        return gate(*_booleans("&", self, other))

    def __or__(self, other: Operand) -> Value:
        a, b = _booleans("|", self, other)
        return assume(a + b - (a & b), Kind.BOOLEAN)

    def __xor__(self, other: Operand) -> Value:
        a, b = _booleans("^", self, other)
        return assume(a + b - 2 * (a & b), Kind.BOOLEAN)

    __radd__, __rmul__, __rmatmul__ = __add__, __mul__, __matmul__
    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__


length = Value(Length(()), [Kind.INTEGER])
"""The number of tokens so far, n."""


def embed(table: Mapping[str, Constant], default: Constant = 0) -> Value:
    """The last token's row of `table`, or `default` for a token that it leaves out."""
    rows = {token: _vector(row) for token, row in table.items()}
    fallback = _vector(default)
    size = len(next(iter(rows.values()), fallback))
    fallback = fallback * size if len(fallback) == 1 else fallback
    for token, row in [*rows.items(), ("default", fallback)]:
        if len(row) != size:
            raise ValueError(f"embed: the row for {token!r} has size {len(row)}, but the first has size {size}.")
    columns = zip(fallback, *rows.values(), strict=True)
    return Value(Table((), rows, fallback), (max(map(Kind.of, set(column))) for column in columns))


def concat(*parts: Operand) -> Value:
    """The parts' components, one after another."""
    values = [as_value(part) for part in parts]
    return _affine(values, [[Term(1, part, i)] for part, value in enumerate(values) for i in range(len(value))])


def linear(matrix: Iterable[Constant], value: Value) -> Value:
    """A constant matrix times `value`."""
    rows = [_vector(row) for row in matrix]
    for row in rows:
        if len(row) != len(value):
            raise ValueError(f"linear: a row of the matrix has size {len(row)}, but the value has size {len(value)}.")
    return _affine([value], [[Term(weight, 0, i) for i, weight in enumerate(row) if weight] for row in rows])


def gate(a: Operand, b: Operand) -> Value:
    """`a * relu(b)`: one neuron of a feed-forward layer for each component."""
    a, b = broadcast("gate", a, b)
    return Value(Gate((a.node, b.node)), map(max, a.kinds, b.kinds, strict=True))


def relu(value: Operand) -> Value:
    """`max(value, 0)`."""
    return gate(1, value)


def attend(query: Operand, key: Operand, value: Operand) -> Value:
    """The mean of `value` over those prefixes whose `key` has the largest dot product with the present `query`."""
    query, key, value = as_value(query), as_value(key), as_value(value)
    require_same_size("attend", query=query, key=key)
    return Value(Attention((query.node, key.node, value.node)), [Kind.RATIONAL] * len(value))


def assume(value: Value, kind: Kind | Sequence[Kind]) -> Value:
    """States that `value` is always of a narrower kind than FASP can see, as when an average times n is whole.

    The interpreter checks the statement on the inputs it is given. The compiler relies on it.
    """
    stated = [kind] * len(value) if isinstance(kind, Kind) else kind
    if len(stated) != len(value):
        raise ValueError(f"assume: the value has size {len(value)}, but there are {len(stated)} kinds.")
    kinds = tuple(map(min, value.kinds, stated, strict=True))
    return value if kinds == value.kinds else Value(Assumption((value.node,), kinds), kinds)


class Program:
    """A next-token rule: the token with the highest score comes next, and the earliest listed among equals.

    Args:
        scores: A value of size 1 for every token of the vocabulary. A token's id is its place in this mapping.
    """

    def __init__(self, scores: Mapping[str, Operand]) -> None:
        values = {token: as_value(score) for token, score in scores.items()}
        for token, value in values.items():
            if not isinstance(token, str) or token.split() != [token]:
                raise ValueError(f"{token!r} cannot be a token: it must be one word.")
            if len(value) != 1:
                raise ValueError(f"The score of {token!r} has size {len(value)}, but must have size 1.")
        self.vocabulary = list(values)
        self.scores = concat(*values.values())


def as_value(operand: Operand) -> Value:
    """`operand`, or the constant value that it stands for."""
    if isinstance(operand, Value):
        return operand
    vector = _vector(operand)
    return Value(Linear((), ((),) * len(vector), vector), map(Kind.of, vector))


def broadcast(operator: str, *operands: Operand) -> list[Value]:
    """The operands at one size."""
    values = [as_value(operand) for operand in operands]
    size = max(map(len, values))
    if any(len(value) not in (1, size) for value in values):
        sizes = " and ".join(str(len(value)) for value in values)
        raise ValueError(f"{operator} needs operands of one size, or of size 1, but got sizes {sizes}.")
    return [value if len(value) == size else concat(*[value] * size) for value in values]


def require(kind: Kind, operator: str, *values: Value) -> None:
    """Refuses operands on which `operator`'s formula would silently compute something else."""
    found = max(max(value.kinds) for value in values)
    if found > kind:
        wanted = kind.name.lower()
        raise ValueError(
            f"{operator} works on {wanted}s, but an operand may be any {found.name.lower()}. "
            f"If it is always {wanted}, say so with assume(value, Kind.{kind.name})."
        )


def require_same_size(operator: str, **values: Value) -> None:
    if len({len(value) for value in values.values()}) > 1:
        sizes = " and ".join(f"{name} has size {len(value)}" for name, value in values.items())
        raise ValueError(f"{operator} needs equal sizes, but {sizes}.")


def _difference(operator: str, a: Operand, b: Operand) -> Value:
    a, b = broadcast(operator, a, b)
    require(Kind.INTEGER, operator, a, b)
    return a - b


def _booleans(operator: str, a: Operand, b: Operand) -> list[Value]:
    both = broadcast(operator, a, b)
    require(Kind.BOOLEAN, operator, *both)
    return both


def _affine(inputs: Sequence[Value], rows: Sequence[Sequence[Term]]) -> Value:
    def kind(row: Sequence[Term]) -> Kind:
        kinds = [max(Kind.of(term.weight), inputs[term.input].kinds[term.component]) for term in row]
        return max([*kinds, Kind.INTEGER if len(row) > 1 else Kind.BOOLEAN])

    node = Linear(tuple(value.node for value in inputs), tuple(map(tuple, rows)), (0,) * len(rows))
    return Value(node, map(kind, rows))


def _constant(value: Value) -> Vector | None:
    return value.node.offsets if isinstance(value.node, Linear) and not value.node.inputs else None


def _vector(constant: Constant) -> Vector:
    return tuple(map(_number, constant if isinstance(constant, Iterable) else [constant]))


def _number(scalar: object) -> Number:
    if isinstance(scalar, int | Integral):
        return int(scalar)
    if not isinstance(scalar, Real):
        raise TypeError(f"Expected a number, but got {scalar!r}. Use embed for tokens and concat to join values.")
    return Fraction(str(scalar))  # through its text, so that 0.1 means a tenth
