"""DPLL with unit propagation, for SAT and QBF, written so that every token is one look-up.

The prompt numbers the clauses. What is known stands in the context as facts, such as `x3=F`. The solver reads the
clauses in order, writing each literal and its value, up to a true literal or a second open one:

    #7 x1 false ¬x3 true   #8 x2 open x5 open+   #9 x1 false x4 open ¬x6 false+ ; unit x4

where `+` says that an open literal has been seen. A unit returns a fact, and a clause with nothing open a conflict.
A `scan` goes once through the clauses; a `pick` goes through again and branches at the first that has two open
literals, or finds them all true. With quantifiers the branch is on the outermost open variable, and a universal unit
is a conflict. Without them, a call that succeeds looks up every variable that it has a word for, and returns the
facts, taking false where there is none:

    x1 x1=T x2 x2=F ... x20 x20=F True
"""

from collections.abc import Sequence

from ...core.markers import CALL, RETURN, SEP
from ..task import Style, check_length
from .formula import EXISTS, FOR_ALL, MAX_VARIABLES, Formula, read_verdict

MAX_LITERALS = 1000
# Training goes past the stated limits.
SAYABLE_CLAUSES, SAYABLE_LITERALS = 110, 1100
# A reading is erased after this many clauses, so that the context holds little more than the prompt.
STRETCH = 32

LITERALS = {sign * v: f"{mark}x{v}" for v in range(1, MAX_VARIABLES + 1) for sign, mark in ((1, ""), (-1, "¬"))}
FACTS = {literal: f"x{abs(literal)}={'T' if literal > 0 else 'F'}" for literal in LITERALS}
NUMBERS = [f"#{number}" for number in range(1, SAYABLE_CLAUSES + 2)]
QUANTIFIERS = {FOR_ALL: "∀", EXISTS: "∃"}
WORDS = [
    *"; end true false false+ open open+ unit conflict scan pick outermost True False".split(),
    *QUANTIFIERS.values(),
    *LITERALS.values(),
    *FACTS.values(),
    *NUMBERS,
]


def stepwise_style(*, quantified: bool, variables: int, clauses: int, assigns: bool = False) -> Style[Formula]:
    """The style for formulas of up to so many variables and clauses. It `assigns` values in a true formula's answer."""

    def check(formula: Formula) -> None:
        formula = _canonical(formula)
        size, count, literals = len(formula.prefix), len(formula.clauses), sum(map(len, formula.clauses))
        if size > variables or count > clauses or literals > MAX_LITERALS:
            raise ValueError(
                f"too large: {size:,} variables, {count:,} clauses and {literals:,} literals; the model takes "
                f"up to {variables} variables, {clauses} clauses and {MAX_LITERALS:,} literals"
            )

    return Style(
        words=WORDS,
        limits=f"{clauses} clauses with {MAX_LITERALS:,} literals in all",
        check=check,
        prompt=lambda formula: _prompt(_canonical(formula), quantified),
        trace=lambda formula, limit: _Solver(_canonical(formula), quantified, assigns, limit).trace(),
        answer=read_verdict,
        assignment=_read_assignment if assigns else None,
    )


def _read_assignment(formula: Formula, words: Sequence[str]) -> list[int]:
    """The facts before the verdict, as literals in the formula's own numbers. Any that is out of place is left out."""
    variables = [variable for _, variable in formula.closed_prefix()]
    stated = zip(variables, words[-2 * MAX_VARIABLES : -1 : 2], strict=False)
    return [sign * old for new, (old, word) in enumerate(stated, 1) for sign in (1, -1) if word == FACTS[sign * new]]


def _canonical(formula: Formula) -> Formula:
    """Variables numbered from 1, and each clause's literals sorted and named once."""
    formula = formula.renumbered()
    return Formula.of((sorted(set(clause), key=lambda x: (abs(x), x)) for clause in formula.clauses), formula.prefix)


def _prompt(formula: Formula, quantified: bool) -> list[str]:
    words = [word for kind, v in formula.prefix for word in (LITERALS[v], QUANTIFIERS[kind])] if quantified else []
    for number, clause in zip(NUMBERS, formula.clauses, strict=False):
        words += [number, *map(LITERALS.__getitem__, clause), ";"]
    return [*words, NUMBERS[len(formula.clauses)], "end"]


class _Solver:
    def __init__(self, formula: Formula, quantified: bool, assigns: bool, limit: float) -> None:
        self.clauses = formula.clauses
        self.kinds = {variable: kind for kind, variable in formula.prefix}
        self.quantified, self.assigns, self.limit = quantified, assigns, limit
        self.assignment: list[str] = []
        self.words: list[str] = []

    def trace(self) -> list[str]:
        self.words.append(CALL)
        self._decide(set())
        return self.words

    def _decide(self, facts: set[int]) -> bool:
        """Finishes a call that has been opened, and whose facts have been written."""
        check_length(self.words, self.limit)
        while not isinstance(outcome := self._propagate(facts), bool):
            self.words += [CALL, FACTS[outcome]]
            value = self._decide(facts | {outcome})
            if value == (self.kinds[abs(outcome)] == EXISTS):
                outcome = value
                break
            facts.add(-outcome)
            self.words.append(FACTS[-outcome])
        if outcome and self.assigns and not self.assignment:
            for variable in range(1, MAX_VARIABLES + 1):
                self.assignment += [LITERALS[variable], FACTS[variable if variable in facts else -variable]]
        self.words += [SEP, *self.assignment, str(outcome), RETURN]
        return outcome

    def _propagate(self, facts: set[int]) -> bool | int:
        """Adds the units of a scan and a pick to `facts`. Returns the formula's value, or a literal to try."""
        words = self.words
        words.append(CALL)
        for mode in ("scan", "pick"):
            words += [mode, NUMBERS[0]] if mode == "scan" else [SEP, CALL, mode, NUMBERS[0], RETURN]
            for index, clause in enumerate(self.clauses, 1):
                opens = self._read(clause, facts)
                found = []
                if opens is not None and len(opens) < 2:
                    if not opens or not self._is_forced(opens[0]):
                        words += [SEP, "conflict", RETURN]
                        return False
                    facts.add(opens[0])
                    found = [FACTS[opens[0]]]
                elif opens and mode == "pick":
                    literal = self._outermost(facts) if self.quantified else opens[1]
                    words += [SEP, QUANTIFIERS[self.kinds[abs(literal)]], LITERALS[literal], RETURN]
                    return literal
                if found or index % STRETCH == 0:
                    words += [SEP, *found, CALL, mode, NUMBERS[index], RETURN]
                else:
                    words.append(NUMBERS[index])
            words.append("end")
        words += [SEP, "end", RETURN]
        return True

    def _read(self, clause: tuple[int, ...], facts: set[int]) -> list[int] | None:
        """The clause's first two open literals, or `None` if a true one comes sooner."""
        words = self.words
        opens: list[int] = []
        for literal in clause:
            words.append(LITERALS[literal])
            if literal in facts:
                words.append("true")
                return None
            if -literal in facts:
                words.append("false+" if opens else "false")
                continue
            words.append("open+" if opens else "open")
            opens.append(literal)
            if len(opens) == 2:
                return opens
        words.append(";")
        return opens

    def _is_forced(self, unit: int) -> bool:
        kind = self.kinds[abs(unit)]
        self.words += ["unit", LITERALS[unit], *([QUANTIFIERS[kind]] if self.quantified else [])]
        return kind == EXISTS

    def _outermost(self, facts: set[int]) -> int:
        self.words.append("outermost")
        variable = 1
        while variable in facts or -variable in facts:
            self.words += [LITERALS[variable], "true" if variable in facts else "false"]
            variable += 1
        self.words += [LITERALS[variable], "open", QUANTIFIERS[self.kinds[variable]]]
        return variable
