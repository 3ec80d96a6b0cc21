"""Measures a model by its own generation, and says where it slips."""

from collections.abc import Iterable
from typing import Any

from ..solving import Solver
from ..tasks.own import Check
from .cases import exam_of_problems, exam_of_rows
from .scoring import outcomes, summarize_by_size


def evaluate(
    model: Any,
    tokenizer: Any,
    rows: Iterable[Any] | None = None,
    *,
    check: Check | None = None,
    budget: int | None = None,
) -> dict[str, Any]:
    """Generates greedily for each row, and returns the fields of `pencil eval`. An unfinished run is wrong.

    `evaluate(solver, problems)` does the same for a built-in task. Under `accelerate launch` the rows are split
    between the processes, and each gets the whole result.

    Args:
        model: Any causal LM. It is enabled if it is not yet.
        tokenizer: Knows the markers, as after `enable_pencil`.
        rows: As `tokenize_traces` takes them. The right answer is a row's `"answer"`, or else what survives of its
            `"completion"`; of a chat, the last turn. Rows that have a `"size"` are also summed up in `"by_size"`.
        check: `check(row, answer)` says whether the text that survives is right, where several answers are.
        budget: The most tokens for one row. By default four times its completion and at least 4,096; without
            a completion, two million.
    """
    if isinstance(model, Solver):
        exam = exam_of_problems(model, tokenizer, budget)
    elif rows is None:
        raise TypeError("evaluate takes a model, its tokenizer and rows")
    else:
        exam = exam_of_rows(model, tokenizer, rows, check, budget)
    return summarize_by_size(outcomes(exam))
