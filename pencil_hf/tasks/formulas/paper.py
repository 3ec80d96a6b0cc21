"""The paper's traces for SAT and QBF, token for token."""

from collections.abc import Iterable, Iterator, Sequence

from ...core.markers import CALL, RETURN, SEP
from ..task import Style, check_length
from .formula import EXISTS, FOR_ALL, MAX_VARIABLES, Clause, Formula, read_verdict

MAX_CLAUSES = 100
QUANTIFIERS = {FOR_ALL: "∀", EXISTS: "∃"}
SHARED_WORDS = [
    *"( ) ∨ ¬ = Question: Answer: Try True False".split(),
    *map(str, range(1, MAX_VARIABLES + 1)),
]


def _sayable(formula: Formula) -> Formula:
    """The formula, closed. Its variables keep their numbers if there are words for them."""
    prefix = formula.closed_prefix()
    if len(prefix) > MAX_VARIABLES or len(formula.clauses) > MAX_CLAUSES:
        raise ValueError(
            f"too large: {len(prefix):,} variables and {len(formula.clauses):,} clauses; "
            f"the paper's traces take up to {MAX_VARIABLES} variables and {MAX_CLAUSES} clauses"
        )
    fits = all(variable <= MAX_VARIABLES for _, variable in prefix)
    return Formula(formula.clauses, prefix) if fits else formula.renumbered()


def _literal(literal: int) -> str:
    return str(literal) if literal > 0 else f"¬ {-literal}"


def _clause(clause: Clause) -> str:
    return f"( {' ∨ '.join(map(_literal, clause))} )"


def _conjunction(clauses: Iterable[Clause]) -> str:
    return " ∧ ".join(map(_clause, clauses))


class _Writer:
    """Collects a trace phrase by phrase."""

    def __init__(self, limit: float) -> None:
        self.words: list[str] = []
        self.limit = limit

    def __call__(self, text: str) -> None:
        self.words += text.split()
        check_length(self.words, self.limit)


def _sat_trace(formula: Formula, limit: float) -> list[str]:
    write = _Writer(limit)

    def call(clauses: Sequence[Clause]) -> bool:
        write(f"{CALL} Question: {_conjunction(clauses)}")
        if not clauses or not all(clauses):
            value = not clauses
        elif unit := next((clause[0] for clause in clauses if len(clause) == 1), None):
            write(f"Found {_literal(unit)}")
            value = assume("Let", unit, clauses)
        else:
            lowest = min(abs(literal) for clause in clauses for literal in clause)
            value = assume("Try", lowest, clauses) or assume("Try", -lowest, clauses)
        write(f"{SEP} Answer: {value} {RETURN}")
        return value

    def assume(verb: str, literal: int, clauses: Sequence[Clause]) -> bool:
        write(f"{verb} {abs(literal)} = {literal > 0}")
        rest = [tuple(other for other in clause if other != -literal) for clause in clauses if literal not in clause]
        return call(rest) if rest and all(rest) else not rest

    call(_sayable(formula).clauses)
    return write.words


def _qbf_prompt(formula: Formula) -> list[str]:
    formula = _sayable(formula)
    prefix = [f"{QUANTIFIERS[kind]} {variable}" for kind, variable in formula.prefix]
    clauses = [f"#{number} {_clause(clause)}" for number, clause in enumerate(formula.clauses, 1)]
    return " ".join([*prefix, ":", *clauses]).split()


def _qbf_trace(formula: Formula, limit: float) -> list[str]:
    formula = _sayable(formula)
    checks = [f"Check #{number} {_clause(clause)}" for number, clause in enumerate(formula.clauses)]
    write = _Writer(limit)

    def call(facts: frozenset[int]) -> bool:
        write(f"{CALL} Question:")
        value = quantify(facts) if len(facts) < len(formula.prefix) else evaluate(facts)
        write(f"{SEP} Answer: {value} {RETURN}")
        return value

    def quantify(facts: frozenset[int]) -> bool:
        kind, variable = formula.prefix[len(facts)]
        write(f"prefix_from {QUANTIFIERS[kind]} {variable}")
        for literal in (-variable, variable):
            write(f"Try {variable} = {literal > 0}")
            if (value := call(facts | {literal})) == (kind == EXISTS):
                break
        return value

    def evaluate(facts: frozenset[int]) -> bool:
        write("evaluate")
        write(" ".join(f"{abs(literal)} = {literal > 0}" for literal in sorted(facts, key=abs)))
        for check, clause in zip(checks, formula.clauses, strict=True):
            satisfied = not facts.isdisjoint(clause)
            write(f"{check} {satisfied}")
            if not satisfied:
                return False
        write("Formula = True")
        return True

    call(frozenset())
    return write.words


def _qbf_hints(words: Sequence[str]) -> Iterator[tuple[int, bool]]:
    """In a clause that is checked: at a variable whether its literal is true, and at `∨` whether one has been."""
    values: dict[str, bool] | None = None
    satisfied = False
    for place, word in enumerate(words):
        if word == "evaluate":
            values = {}
        elif values is None or word in ("", SEP):  # a stretch may begin after the values were stated
            values = None
        elif words[place - 1] == "=":
            values[words[place - 2]] = word == "True"
        elif word == "(":
            satisfied = False
        elif word == "∨":
            yield place, satisfied
        elif word in values:
            is_true = values[word] != (words[place - 1] == "¬")
            satisfied |= is_true
            yield place, is_true


PAPER_SAT = Style(
    words=[*SHARED_WORDS, "∧", "Found", "Let"],
    limits=f"{MAX_CLAUSES} clauses",
    prompt=lambda formula: _conjunction(_sayable(formula).clauses).split(),
    trace=_sat_trace,
    check=_sayable,
    answer=read_verdict,
)
PAPER_QBF = Style(
    words=[
        *SHARED_WORDS,
        *"∀ ∃ : prefix_from evaluate Check Formula".split(),
        *(f"#{number}" for number in range(MAX_CLAUSES + 1)),
    ],
    limits=f"{MAX_CLAUSES} clauses",
    prompt=_qbf_prompt,
    trace=_qbf_trace,
    hints=_qbf_hints,
    check=_sayable,
    answer=read_verdict,
)
