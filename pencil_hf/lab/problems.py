"""Endless seeded problems, split so that no test problem is ever a training problem."""

import json
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from random import Random
from typing import Any

from ..tasks.task import Task

# One problem in so many, by a hash of its prompt, is kept for testing.
TEST_SHARE = 16
ATTEMPTS = 10_000


def fingerprint(task: Task, problem: Any) -> str:
    """The same for problems that the stepwise model could not tell apart."""
    return " ".join(task.styles["stepwise"].prompt(problem))


def draw(task: Task, rng: Random, size: int, *, varied: bool, test: bool, excluded: Collection[str] = ()) -> Any:
    """A problem from the test split or the training split whose fingerprint is not in `excluded`."""
    refusal = ValueError(f"there are too few {task.name} problems of size {size}")
    for _ in range(ATTEMPTS):
        problem = (task.varied_problem if varied else task.paper_problem)(rng, size)
        try:
            key = fingerprint(task, problem)
        except ValueError:
            if not varied:
                raise
            continue  # the wider distribution sometimes overshoots the range
        if (zlib.crc32(key.encode()) % TEST_SHARE == 0) == test and key not in excluded:
            return problem
    raise refusal
