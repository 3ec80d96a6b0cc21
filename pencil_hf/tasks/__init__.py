"""The built-in tasks."""

from .formulas import QBF, SAT
from .task import Task

TASKS: dict[str, Task] = {task.name: task for task in (SAT, QBF)}
