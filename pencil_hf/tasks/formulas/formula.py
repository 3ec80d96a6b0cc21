"""A formula in conjunctive normal form, and its exact value."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

FOR_ALL, EXISTS = "a", "e"
MAX_VARIABLES = 20

Clause = tuple[int, ...]


@dataclass(frozen=True)
class Formula:
    """Clauses of signed variable numbers under quantifiers, outermost first. A SAT formula has no prefix."""

    clauses: tuple[Clause, ...]
    prefix: tuple[tuple[str, int], ...] = ()

    @classmethod
    def of(cls, clauses: Iterable[Iterable[int]], prefix: Iterable[Iterable[Any]] = ()) -> Formula:
        return cls(tuple(map(tuple, clauses)), tuple((kind, variable) for kind, variable in prefix))

    @classmethod
    def from_record(cls, record: Any) -> Formula:
        clauses, prefix = record["clauses"], record.get("prefix", [])
        if not _is_table(clauses) or not _is_table(prefix):
            raise ValueError('"clauses" and "prefix" must be lists of lists')
        formula = cls.of(clauses, prefix)
        numbers = [*(literal for clause in formula.clauses for literal in clause), *(v for _, v in formula.prefix)]
        if any(type(number) is not int or number == 0 for number in numbers):
            raise ValueError("literals and variables must be non-zero integers")
        if any(kind not in (FOR_ALL, EXISTS) or variable < 0 for kind, variable in formula.prefix):
            raise ValueError(f"each quantifier must be [{FOR_ALL!r} or {EXISTS!r}, variable]")
        if len({variable for _, variable in formula.prefix}) < len(formula.prefix):
            raise ValueError("a variable is quantified twice")
        return formula

    def to_record(self) -> dict[str, Any]:
        return {"size": self.size, **({"prefix": self.prefix} if self.prefix else {}), "clauses": self.clauses}

    @property
    def size(self) -> int:
        return len(self.closed_prefix())

    def closed_prefix(self) -> tuple[tuple[str, int], ...]:
        """The prefix with the free variables put first, as existentials."""
        free = {abs(literal) for clause in self.clauses for literal in clause} - {v for _, v in self.prefix}
        return (*((EXISTS, variable) for variable in sorted(free)), *self.prefix)

    def renumbered(self) -> Formula:
        """The same formula, closed, with its variables numbered from 1 in the order of their quantifiers."""
        prefix = self.closed_prefix()
        names = {sign * old: sign * new for new, (_, old) in enumerate(prefix, 1) for sign in (1, -1)}
        return Formula(
            tuple(tuple(names[literal] for literal in clause) for clause in self.clauses),
            tuple((kind, names[variable]) for kind, variable in prefix),
        )

    def fingerprint(self) -> str:
        """The same whatever the order of the clauses and their literals, and however often they are repeated."""
        formula = self.renumbered()
        clauses = sorted({tuple(sorted(set(clause))) for clause in formula.clauses})
        return "".join(kind for kind, _ in formula.prefix) + ";".join(" ".join(map(str, clause)) for clause in clauses)

    def is_satisfied_by(self, literals: Iterable[int]) -> bool:
        """Whether these literals give each variable one value, and each clause a true literal."""
        true = set(literals)
        complete = sorted(map(abs, true)) == sorted(variable for _, variable in self.closed_prefix())
        return complete and not any(map(true.isdisjoint, self.clauses))

    def value(self) -> bool:
        """Whether the formula is true (without a prefix: satisfiable), by its whole truth table."""
        formula = self.renumbered()
        count = len(formula.prefix)
        if count > MAX_VARIABLES:
            raise ValueError(f"the exact check takes up to {MAX_VARIABLES} variables, not {count}")
        columns = _columns(count)
        table = (1 << (1 << count)) - 1
        for clause in formula.clauses:
            satisfied = 0
            for literal in clause:
                satisfied |= columns[literal]
            table &= satisfied
        for kind, variable in reversed(formula.prefix):
            half = 1 << (variable - 1)
            when_true, when_false = table >> half, table & ((1 << half) - 1)
            table = when_true & when_false if kind == FOR_ALL else when_true | when_false
        return bool(table)


def _is_table(rows: Any) -> bool:
    return isinstance(rows, list | tuple) and all(isinstance(row, list | tuple) for row in rows)


@cache
def _columns(count: int) -> dict[int, int]:
    """For each literal, an integer whose bit `i` says whether assignment `i` makes it true."""
    if count == 0:
        return {}
    half = 1 << (count - 1)
    doubled = {literal: column | column << half for literal, column in _columns(count - 1).items()}
    return doubled | {-count: (1 << half) - 1, count: ((1 << half) - 1) << half}


def read_verdict(_: Formula, words: Any) -> bool | None:
    """The `True` or `False` with which every trace of a formula ends."""
    return {"True": True, "False": False}.get(words[-1]) if words else None
