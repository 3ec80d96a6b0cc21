"""The built-in tasks."""

from pathlib import Path

from .formulas import QBF, SAT
from .puzzle import PUZZLE
from .task import Task

TASKS: dict[str, Task] = {task.name: task for task in (SAT, QBF, PUZZLE)}


def task_of_file(path: Path) -> Task:
    """The task whose files end as this one does."""
    by_suffix = {suffix: task for task in TASKS.values() for suffix in task.suffixes}
    if path.suffix.lower() not in by_suffix:
        raise ValueError(f"cannot tell the kind of problem from the name; it should end in {', '.join(by_suffix)}")
    return by_suffix[path.suffix.lower()]
