"""Puts rows of text, and the problems of the built-in tasks, into the one form that is scored."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from ..core.architecture import unwrap
from ..core.attach import is_attached
from ..core.sequence import SamplingParams, Sequence
from ..engine.engine import Engine
from ..hf.enable import enable_pencil
from ..solving import Solver
from ..tasks.task import DEFAULT_BUDGET
from ..traces.encoding import TraceEncoder
from ..traces.rows import naming_the_row, rows_of

Check = Callable[[Mapping[str, Any], str], Any]
LEAST_BUDGET = 4096


class Case(NamedTuple):
    """One problem, in a model's tokens.

    Attributes:
        reference: The trace to compare a run of so many tokens with. Empty if it is too long to write out.
        is_right: Judges a run that came to its end.
        unknown_words: With any, the model cannot try the problem, which counts as wrong.
    """

    prompt: list[int]
    size: int | None
    budget: int
    reference: Callable[[int], list[int]] | None
    is_right: Callable[[Sequence], bool]
    unknown_words: Collection[str] = ()


class Exam(NamedTuple):
    engine: Any
    tokenizer: PreTrainedTokenizerBase
    cases: list[Case]


def exam_of_problems(solver: Solver, problems: Iterable[Any], budget: int | None = None) -> Exam:
    setting, to_ids = solver.setting, solver.tokenizer.convert_tokens_to_ids

    def case(problem: Any) -> Case:
        return Case(
            to_ids(setting.prompt(problem)),
            problem.size,
            budget or DEFAULT_BUDGET,
            reference=lambda generated: to_ids(setting.reference(problem, generated) or []),
            is_right=lambda run: solver.read(problem, [], run).is_right(setting, problem),
        )

    return Exam(solver.engine or Engine(solver.model), solver.tokenizer, list(map(case, problems)))


def exam_of_rows(
    model: Any, tokenizer: PreTrainedTokenizerBase, rows: Iterable[Any], check: Check | None, budget: int | None
) -> Exam:
    if isinstance(rows, Mapping):
        raise ValueError(f"evaluate takes the rows of one split, but was given a dict of {', '.join(map(str, rows))}.")
    encode = TraceEncoder(tokenizer)  # first, as it refuses a tokenizer that has never had markers
    cases = []
    for index, row in enumerate(rows_of(rows)):
        with naming_the_row(index):
            cases.append(case_of_row(row, encode, check, budget))
    return Exam(engine_for(model, tokenizer), tokenizer, cases)


def engine_for(model: Any, tokenizer: PreTrainedTokenizerBase) -> Engine:
    if not is_attached(unwrap(model)):
        enable_pencil(model, tokenizer)
    return Engine(model)


def case_of_row(row: Mapping[str, Any], encode: TraceEncoder, check: Check | None, budget: int | None) -> Case:
    has_trace = row.get("completion") is not None or row.get("messages") is not None
    if not (has_trace or check or row.get("answer") is not None):
        raise ValueError("it needs a 'completion' or an 'answer', unless there is a check")
    # A template may refuse an empty reply, and only the prompt of this one is used.
    filler = "" if isinstance(row.get("prompt"), str) else "?"
    *_, (prompt, trace) = encode(row if has_trace else {**row, "completion": filler})
    answer_in = partial(_answer_in, encode.tokenizer)
    if check is None and row.get("answer") is not None:
        due = answer_in([*encode.text.continuation(str(row["answer"])), trace[-1]])
    else:
        due = answer_in(_survivors(prompt, trace, encode))
    return Case(
        prompt,
        row["size"] if isinstance(row.get("size"), int) else None,
        budget or max(LEAST_BUDGET, 4 * len(trace)),
        reference=(lambda _: trace) if has_trace else None,
        is_right=lambda run: bool(check(row, answer_in(run.survivors))) if check else answer_in(run.survivors) == due,
    )


def _survivors(prompt: list[int], trace: list[int], encode: TraceEncoder) -> list[int]:
    """As the engine would leave them, even where the trace closes a call that the prompt opened."""
    run = Sequence(prompt, encode.markers, SamplingParams(max_new_tokens=len(trace)))
    for token in trace:
        run.append(token)
    return run.survivors


def _answer_in(tokenizer: PreTrainedTokenizerBase, survivors: list[int]) -> str:
    """The text before the end token."""
    return tokenizer.decode(survivors[:-1]).strip()
