"""Boolean formulas, with and without quantifiers: the SAT and QBF tasks."""

from typing import Any

from ..task import Task
from .dimacs import parse_dimacs, parse_qdimacs
from .formula import Formula
from .generators import paper_qbf, paper_sat
from .kinds import QBF_KINDS, SAT_KINDS, false_clauses, like_clauses, repeated_literals
from .paper import PAPER_QBF, PAPER_SAT
from .stepwise import stepwise_style


def _is_right(formula: Formula, answer: Any) -> bool:
    return answer is formula.value()


def _unquantified(record: Any) -> Formula:
    if record.get("prefix"):
        raise ValueError("it has quantifiers, so it needs a QBF model")
    return Formula.from_record(record)


SAT = Task(
    name="sat",
    suffixes=(".cnf", ".dimacs"),
    unit="variables",
    paper_sizes=range(3, 11),
    styles={
        "stepwise": stepwise_style(quantified=False, variables=20, clauses=100, assigns=True),
        "paper": PAPER_SAT,
    },
    parse=parse_dimacs,
    from_record=_unquantified,
    paper_problem=paper_sat,
    kinds=SAT_KINDS,
    drills={"like clauses": like_clauses},
    fingerprint=Formula.fingerprint,
    is_right=_is_right,
    describe=lambda answer: "satisfiable" if answer else "unsatisfiable",
)
QBF = Task(
    name="qbf",
    suffixes=(".qdimacs",),
    unit="variables",
    paper_sizes=range(3, 11),
    styles={"stepwise": stepwise_style(quantified=True, variables=12, clauses=60), "paper": PAPER_QBF},
    parse=parse_qdimacs,
    from_record=Formula.from_record,
    paper_problem=paper_qbf,
    kinds=QBF_KINDS,
    drills={"false clauses": false_clauses, "repeated literals": repeated_literals},
    fingerprint=Formula.fingerprint,
    is_right=_is_right,
    describe=lambda answer: "true" if answer else "false",
)
