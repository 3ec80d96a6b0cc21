"""Puts rows of text, and the problems of the built-in tasks, into the one form that is scored."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from ..core.architecture import unwrap
from ..core.attach import is_attached
from ..core.rule import DEFAULT_BUDGET
from ..core.sequence import SamplingParams, Sequence
from ..engine.engine import Engine
from ..hf.enable import enable_pencil
from ..solving import Solver
from ..tasks.own import PLAIN_RETURN, Check, Row, trained_for
from ..traces.encoding import TraceEncoder
from ..traces.messages import Message, from_json
from ..traces.rows import naming_the_row, rows_of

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
    # First, as it refuses a tokenizer that has never had markers.
    reader = RowReader(tokenizer, trained_for(model.config)[0])
    cases = []
    for index, row in enumerate(rows_of(rows)):
        with naming_the_row(index):
            cases.append(reader.case(row, check, budget))
    return Exam(engine_for(model, tokenizer), tokenizer, cases)


def engine_for(model: Any, tokenizer: PreTrainedTokenizerBase) -> Engine:
    if not is_attached(unwrap(model)):
        enable_pencil(model, tokenizer)
    return Engine(model)


class RowReader:
    """Reads the question and the right answer off a row, and a model's answer off its run."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, mode: str) -> None:
        self.encode, self.mode = TraceEncoder(tokenizer), mode
        self.plain_return = tokenizer.get_vocab().get(PLAIN_RETURN) if mode == "cot" else None

    def case(self, row: Row, check: Check | None, budget: int | None) -> Case:
        prompt, trace, has_trace = self._last_turn(row)
        if not (has_trace or check or row.get("answer") is not None):
            raise ValueError("it needs a 'completion' or an 'answer', unless there is a check")
        due = None
        if check is None:
            stated = row.get("answer") is not None
            due = (
                self._text(self.encode.text.continuation(str(row["answer"]))) if stated else self.answer(prompt, trace)
            )

        def is_right(run: Sequence) -> bool:
            if self.plain_return is not None:
                run = self._replay(prompt, run.survivors)
            # A thought that was left open is no answer, unless the row's own trace ends that way.
            if run.is_in_call and not (has_trace and self._replay(prompt, trace).is_in_call):
                return False
            answer = self._text(run.survivors[:-1])
            return bool(check(row, answer)) if check else answer == due

        size = row["size"] if isinstance(row.get("size"), int) else None
        budget = budget or (max(LEAST_BUDGET, 4 * len(trace)) if has_trace else DEFAULT_BUDGET)
        return Case(prompt, size, budget, (lambda _: trace) if has_trace else None, is_right)

    def answer(self, prompt: list[int], trace: list[int]) -> str:
        """What the rule would leave of a finished trace, even one that closes its prompt's call or never erases."""
        return self._text(self._replay(prompt, trace).survivors[:-1])

    def _replay(self, prompt: list[int], trace: list[int]) -> Sequence:
        markers = self.encode.markers
        run = Sequence(prompt, markers, SamplingParams(max_new_tokens=len(trace)))
        for token in trace:
            run.append(markers.ret if token == self.plain_return else token)
        return run

    def _text(self, tokens: list[int]) -> str:
        return self.encode.tokenizer.decode(tokens).strip()

    def _last_turn(self, row: Row) -> tuple[list[int], list[int], bool]:
        if not isinstance(row, Mapping) or (row.get("prompt") is None and not row.get("messages")):
            raise ValueError(f"it must be a dict with a 'prompt' or 'messages', not {row!r:.80}")
        has_trace = row.get("completion") is not None
        if not has_trace and (messages := from_json(row.get("messages"), "messages")):
            has_trace = Message.read(messages[-1]).role == "assistant"
            row = row if has_trace else {**row, "prompt": messages}
        # A template may refuse an empty reply, and only the prompt of this one is used.
        filler = "" if isinstance(row.get("prompt"), str) else "?"
        *_, (prompt, trace) = self.encode(row if has_trace else {**row, "completion": filler})
        return prompt, trace, has_trace
