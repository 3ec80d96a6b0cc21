"""Evaluates a model on the held-out problems of a user's own task."""

from collections.abc import Iterator
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from ..solving import load_with_tokenizer
from ..tasks.own import Example, OwnTask, Row, in_mode, size_range, trained_for
from ..tasks.task import DEFAULT_COUNT
from ..traces.encoding import TraceEncoder
from ..traces.text import UnknownWords
from .cases import Case, Exam, case_of_row, engine_for
from .report import write_report
from .scoring import outcomes, summarize_by_size


def evaluate_task(
    model: str | PathLike[str],
    task: str | PathLike[str] | Example,
    *,
    sizes: range | int | None = None,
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
        count: Problems of each size, if it has so many.
        report: A folder for the plot, and for a page of each common slip.
    """
    source = model if isinstance(model, str) else Path(model)
    loaded, tokenizer = load_with_tokenizer(source, device)
    chosen = None if sizes is None else size_range(sizes)
    exams = dict(exams_of_task(loaded, tokenizer, OwnTask.load(task), chosen, count, seed, budget))
    judged = [outcome for exam in exams.values() if exam.cases for outcome in outcomes(exam)]
    if not judged:
        raise ValueError("these sizes have too few distinct problems to hold any out")
    result = summarize_by_size(judged)
    if report is not None:
        write_report(Path(report), exams, result)
    return result


def exams_of_task(
    model: Any, tokenizer: Any, task: OwnTask, sizes: range | None, count: int, seed: int, budget: int | None
) -> Iterator[tuple[int, Exam]]:
    """Each size with its test problems, written in the model's mode."""
    encode, (mode, trained_sizes) = TraceEncoder(tokenizer), trained_for(model.config)
    engine = engine_for(model, tokenizer)

    def case(row: Row) -> Case:
        try:
            return case_of_row(in_mode(row, mode), encode, lambda _, answer: task.is_right(row, answer), budget)
        except UnknownWords as error:
            return Case([], row["size"], 0, None, lambda _: False, error.words)

    for size in sizes or trained_sizes or task.sizes:
        yield size, Exam(engine, tokenizer, list(map(case, islice(task.test_rows(size, seed), count))))
