"""Endless seeded problems, split so that no test problem is ever a training problem."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import Any

from ..tasks.setting import Setting
from ..tasks.task import DEFAULT_COUNT, Task, is_test
from .records import problem_of, read_records

ATTEMPTS = 10_000


class TooFewProblemsError(ValueError):
    """The smallest sizes have only a handful of distinct problems."""


def draw(
    task: Task,
    rng: Random,
    size: int,
    *,
    varied: bool | str,
    test: bool,
    excluded: Collection[str] = (),
    past_limits: bool = False,
) -> Any:
    """A problem from the test split or the training split whose fingerprint is not in `excluded`.

    `varied` is false for the paper's distribution, true for any other kind of problem, or a kind's or drill's name.
    """
    named = {**task.kinds, **task.drills}
    make = named[varied] if isinstance(varied, str) else task.varied_problem if varied else task.paper_problem
    for _ in range(ATTEMPTS):
        problem = make(rng, size)
        try:
            if not past_limits:
                task.styles["stepwise"].check(problem)
            key = task.fingerprint(problem)
        except ValueError:
            if not varied:
                raise
            continue  # the wider distribution sometimes overshoots the range
        if is_test(key) == test and key not in excluded:
            return problem
    raise TooFewProblemsError(
        f"cannot draw a {task.name} problem of size {size}: there are too few, or they are too large"
    )


def problems_by_size(
    setting: Setting, file: Path | None, sizes: range | None, count: int | None, varied: bool = False, seed: int = 0
) -> dict[int, list[Any]]:
    """Up to `count` test problems of each size: a file's, or fresh ones, as many as the size has.

    Refuses any beyond the setting's range.
    """
    task, groups = setting.problems, defaultdict(list)

    def in_range(problem: Any) -> Any:
        setting.prompt(problem)
        return problem

    def if_wanted(record: dict[str, Any]) -> Any:
        problem = problem_of(record, task)
        return in_range(problem) if sizes is None or problem.size in sizes else None

    if file is not None:
        for problem in filter(None, read_records(file, if_wanted)):
            groups[problem.size].append(problem)
    else:
        for size in sizes or [size for size in task.paper_sizes if size <= setting.max_size] or [setting.max_size]:
            setting.check_size(size)
            rng = Random(f"test {seed} {size}")
            drawn: dict[str, Any] = {}  # No repeats: a shape with only one problem would otherwise crowd the sample.
            with suppress(TooFewProblemsError):
                for _ in range(count or DEFAULT_COUNT):
                    problem = in_range(draw(task, rng, size, varied=varied, test=True, excluded=drawn))
                    drawn[task.fingerprint(problem)] = problem
            groups[size] = list(drawn.values())
    if not groups:
        raise ValueError(f"{file} has no problems{' of these sizes' if sizes else ''}")
    return {size: groups[size][:count] for size in sorted(groups)}
