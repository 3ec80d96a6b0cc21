"""Evaluates a model on the held-out problems of a user's own task."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import cycle, islice
from os import PathLike
from pathlib import Path
from random import Random
from typing import Any

import torch

from ..solving import load_with_tokenizer
from ..tasks.own import Check, Example, OwnTask, Row, in_mode, size_range, trained_for
from ..tasks.task import DEFAULT_COUNT
from ..tasks.task_file import blaming
from ..tasks.vocabulary import tokens_in
from ..traces.text import UnknownWords
from .cases import Case, Exam, RowReader, engine_for
from .report import write_report
from .scoring import outcomes, summarize_by_size

TRIED = 40  # rows on which a task's way of judging is tried
TOO_FEW = "these sizes have too few different prompts to hold any out: vary their names, order or values"


def evaluate_task(
    model: str | PathLike[str],
    task: str | PathLike[str] | Example,
    *,
    sizes: range | int | None = None,
    check: Check | None = None,
    count: int = DEFAULT_COUNT,
    seed: int = 0,
    budget: int | None = None,
    device: str | torch.device | None = None,
    report: str | PathLike[str] | None = None,
) -> dict[str, Any]:
    """`pencil eval RUN --task TASK.py`: the fields of `evaluate`, on problems that `train_task` never draws.

    Args:
        model: A folder, or a model on the Hub.
        task: A file that defines `example(rng, size)`, or that function.
        sizes: By default those of training.
        check: `check(row, answer)`, in place of the file's.
        count: Problems of each size, if it has so many.
        report: A folder for the plot, and for a page of each common slip.
    """
    if report is not None:
        Path(report).mkdir(parents=True, exist_ok=True)
    source = model if isinstance(model, str) else Path(model)
    loaded, tokenizer = load_with_tokenizer(source, device)
    chosen = None if sizes is None else size_range(sizes)
    exams = dict(exams_of_task(loaded, tokenizer, OwnTask.load(task, check), chosen, count, seed, budget))
    judged = [outcome for exam in exams.values() if exam.cases for outcome in outcomes(exam)]
    result = summarize_by_size(judged)
    if report is not None:
        write_report(Path(report), exams, result)
    return result


def exams_of_task(
    model: Any, tokenizer: Any, task: OwnTask, sizes: range | None, count: int, seed: int, budget: int | None
) -> Iterator[tuple[int, Exam]]:
    """Each size with its test problems, written in the model's mode."""
    mode, trained_sizes = trained_for(model.config)
    reader, sizes = RowReader(tokenizer, mode), sizes or trained_sizes or task.sizes
    check_judge(task, sizes, reader)
    engine = engine_for(model, tokenizer)

    def case(row: Row) -> Case:
        check = task.check and (lambda _, answer: _accepts(task, row, answer))
        try:
            return reader.case(in_mode(row, mode), check, budget)
        except UnknownWords as error:
            return Case([], row["size"], 0, None, lambda _: False, error.words)

    for size in sizes:
        yield size, Exam(engine, tokenizer, list(map(case, islice(task.test_rows(size, seed), count))))


def check_judge(task: OwnTask, sizes: range, reader: RowReader) -> None:
    """Refuses a task that would mark its own traces wrong, or any nonsense right, or that has no test problem."""
    rng = Random("judge")
    rows = [task.row(rng, size) for size in islice(cycle(sizes), TRIED)]
    for row in rows:
        try:
            [(prompt, trace)] = reader.encode(in_mode(row, reader.mode))
        except UnknownWords:
            continue
        answer = reader.answer(prompt, trace)
        if task.check:
            with blaming(task.path, "check(row, answer)"):
                if not (verdict := task.check(row, answer)):
                    raise ValueError(f"it gives {verdict!r} for {answer!r:.200}, which the task's own trace leaves")
        elif row.get("answer") is not None and tokens_in(str(row["answer"]).strip()) != tokens_in(answer):
            raise ValueError(
                f"{task.name}'s trace leaves {answer!r:.200}, but its 'answer' is {str(row['answer'])!r:.200}: "
                "write them alike, or leave 'answer' out"
            )
    if task.check and all(_accepts(task, row, "nonsense") for row in rows):
        raise ValueError(f"check(row, answer) in {task.name} accepts nonsense. If it is a helper, give it another name")
    if not any(next(task.test_rows(size), None) for size in reversed(sizes)):
        raise ValueError(TOO_FEW)


def _accepts(task: OwnTask, row: Row, answer: str) -> bool:
    """The check works on right answers, so an error means that it could not even read this one."""
    with suppress(Exception), blaming(task.path, "check(row, answer)"):
        return bool(task.check and task.check(row, answer))
    return False
