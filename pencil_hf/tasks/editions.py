"""An edition fixes a task's words, traces, limits, generators and test problems.

Models, runs and data sets name their edition, and so keep their meaning. Those that name none are of the first.
"""

from collections.abc import Callable
from dataclasses import replace
from random import Random
from typing import Any

from . import TASKS
from .formulas import QBF, SAT
from .formulas.generators import varied_qbf, varied_sat
from .formulas.stepwise import NUMBERS, stepwise_style
from .puzzle import PUZZLE, first_edition
from .task import Style, Task


def _first(task: Task, varied: Callable[[Random, int], Any], **styles: Style) -> Task:
    """One kind of varied problem, and a split by the whole prompt."""

    def fingerprint(problem: Any) -> str:
        styles["stepwise"].check(problem)
        return " ".join(styles["stepwise"].prompt(problem))

    return replace(task, styles={**task.styles, **styles}, kinds={"mixed": varied}, drills={}, fingerprint=fingerprint)


def _to_100_clauses(style: Style) -> Style:
    return replace(style, words=[word for word in style.words if word not in NUMBERS[101:]])


EDITION = 2
EDITIONS: dict[int, dict[str, Task]] = {
    1: {
        "sat": _first(
            SAT, varied_sat, stepwise=_to_100_clauses(stepwise_style(quantified=False, variables=20, clauses=100))
        ),
        "qbf": _first(QBF, varied_qbf, stepwise=_to_100_clauses(QBF.styles["stepwise"])),
        "puzzle": _first(PUZZLE, first_edition.varied, stepwise=first_edition.STEPWISE, paper=first_edition.PAPER),
    },
    EDITION: TASKS,
}
