"""The built-in tasks."""

from pathlib import Path

from .files import COMPRESSIONS, plain_suffix
from .formulas import QBF, SAT
from .puzzle import PUZZLE
from .task import Task

TASKS: dict[str, Task] = {task.name: task for task in (SAT, QBF, PUZZLE)}


def task_of_file(path: Path) -> Task:
    """The task whose files end as this one does."""
    by_suffix = {suffix: task for task in TASKS.values() for suffix in task.suffixes}
    if plain_suffix(path) not in by_suffix:
        raise ValueError(
            f"cannot tell the kind of problem from the name; it should end in {', '.join(by_suffix)}, "
            f"and after that perhaps in {', '.join(COMPRESSIONS)}"
        )
    return by_suffix[plain_suffix(path)]


def task_of_text(text: str, preferred: str | None = None) -> Task:
    """The task of a problem without a name. A formula with no quantifier is SAT, unless QBF is `preferred`."""
    if text.lstrip().startswith("{"):
        return PUZZLE
    return QBF if preferred == QBF.name or QBF.parse(text).prefix else SAT
