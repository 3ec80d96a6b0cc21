"""Runs a model on cases, judges each run, and sums the runs up."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from math import sqrt
from operator import attrgetter, eq
from statistics import fmean
from typing import Any, NamedTuple

from accelerate import PartialState
from accelerate.utils import gather_object
from transformers import PreTrainedTokenizerBase

from ..core.rule import reduce
from ..core.sequence import Sequence
from ..engine.engine import FinishEvent
from ..viewer.timeline import first_departure
from .cases import Case, Exam

SHOWN_BEFORE = 12
SLIPS = 5


class Slip(NamedTuple):
    """Where a run first left its reference trace. Slips of one `pattern` differ only in their numbers and letters."""

    token: int
    after: str
    context: str
    expected: str
    got: str
    pattern: str


@dataclass
class Outcome:
    """How one run compares with the truth and with the reference trace."""

    problem: int
    size: int | None
    right: bool
    stop_reason: str
    trace_rate: float | None = None
    generated_tokens: int = 0
    peak_context: int = 0
    slip: Slip | None = None
    unknown_words: Collection[str] = ()


def outcomes(exam: Exam, on_progress: Callable[[], None] = lambda: None) -> list[Outcome]:
    """Runs and judges each case. Several processes share the cases, and each gets all the outcomes."""
    if not exam.cases:
        raise ValueError("there are no problems to evaluate on")
    state = PartialState(cpu=exam.engine.model.device.type == "cpu")
    share = list(enumerate(exam.cases))[state.process_index :: state.num_processes]
    judged = [
        Outcome(index, case.size, False, "unknown words", 0.0, unknown_words=case.unknown_words)
        for index, case in share
        if case.unknown_words
    ]
    for index, run in runs(exam, (index for index, case in share if not case.unknown_words)):
        judged.append(judge(exam.tokenizer, index, exam.cases[index], run))
        on_progress()
    return sorted(gather_object(judged), key=lambda outcome: outcome.problem)


def runs(exam: Exam, indices: Iterable[int]) -> Iterator[tuple[int, Sequence]]:
    """The greedy runs of these cases, as they finish. None is kept, as a trace may have millions of tokens."""
    waiting = {}
    for index in indices:
        case = exam.cases[index]
        try:
            run = exam.engine.add_request(case.prompt, do_sample=False, max_new_tokens=case.budget, output_trace=True)
        except ValueError as error:
            raise ValueError(f"Problem {index}: {error}") from None
        waiting[run] = index
    while waiting:
        for event in exam.engine.step():
            if isinstance(event, FinishEvent) and event.sequence in waiting:
                if event.sequence.error:
                    raise event.sequence.error
                yield waiting.pop(event.sequence), event.sequence


def judge(tokenizer: PreTrainedTokenizerBase, problem: int, case: Case, run: Sequence) -> Outcome:
    right, trace = run.stop_reason == "end" and case.is_right(run), run.trace or []
    outcome = Outcome(problem, case.size, right, str(run.stop_reason), None, run.generated_tokens, run.peak_context)
    if case.reference is None:
        return outcome
    expected, given = case.reference(len(trace)), len(case.prompt)
    # The paper's measure: agreeing positions of the whole text, prompt included, over the longer length.
    agreeing = given + sum(map(eq, trace, expected, strict=False)) if expected else 0
    outcome.trace_rate = agreeing / (given + max(len(trace), len(expected)))
    if (at := first_departure(trace, expected)) is not None and at < min(len(trace), len(expected)):
        context, decode = reduce(case.prompt + trace[:at], run.markers), tokenizer.decode
        due, came = decode([expected[at]]), decode([trace[at]])
        pattern = re.sub(r"\b[^\W\d]\b", "a", re.sub(r"\d+", "0", f"{decode(context[-2:])}\n{due}\n{came}"))
        after = decode(trace[max(0, at - SHOWN_BEFORE) : at])
        outcome.slip = Slip(at, after, decode(context), due, came, pattern)
    return outcome


def wilson_interval(right: int, count: int, z: float = 1.96) -> tuple[float, float]:
    """The 95% interval of a proportion, which stays honest at 0 and at 100%."""
    centre = (right + z * z / 2) / (count + z * z)
    margin = z * sqrt(right * (count - right) / count + z * z / 4) / (count + z * z)
    return max(0.0, centre - margin), min(1.0, centre + margin)


def summarize(outcomes: list[Outcome]) -> dict[str, Any]:
    count, right = len(outcomes), sum(outcome.right for outcome in outcomes)
    rates = [outcome.trace_rate for outcome in outcomes if outcome.trace_rate is not None]
    slipped = [(outcome, outcome.slip) for outcome in sorted(outcomes, key=attrgetter("right")) if outcome.slip]
    return {
        "problems": count,
        "accuracy": right / count,
        "interval": wilson_interval(right, count),
        "unfinished": sum(outcome.stop_reason != "end" for outcome in outcomes),
        "loops": sum(outcome.stop_reason == "loop" for outcome in outcomes),
        "trace_rate": fmean(rates) if rates else None,
        "exact_traces": fmean(rate == 1 for rate in rates) if rates else None,
        "mean_tokens": fmean(outcome.generated_tokens for outcome in outcomes),
        "max_tokens": max(outcome.generated_tokens for outcome in outcomes),
        "peak_context": max(outcome.peak_context for outcome in outcomes),
        "first_wrong_step": _fields(*slipped[0], "after") if slipped else None,
        "slips": _commonest(slipped),
        "unknown_words": sorted({word for outcome in outcomes for word in outcome.unknown_words}),
    }


def summarize_by_size(outcomes: list[Outcome]) -> dict[str, Any]:
    sizes = sorted({outcome.size for outcome in outcomes if outcome.size is not None})
    by_size = {size: summarize([outcome for outcome in outcomes if outcome.size == size]) for size in sizes}
    return summarize(outcomes) | ({"by_size": by_size} if by_size else {})


def _commonest(slipped: list[tuple[Outcome, Slip]]) -> list[dict[str, Any]]:
    """The patterns that cost the most answers, each with its briefest example among the wrong runs."""
    alike = defaultdict(list)
    for outcome, slip in sorted(slipped, key=lambda pair: (pair[0].right, len(pair[1].context))):
        alike[slip.pattern].append((outcome, slip))
    slips = [
        {"runs": len(group), "wrong_runs": sum(not run.right for run, _ in group), **_fields(*group[0], "context")}
        for group in alike.values()
    ]
    return sorted(slips, key=lambda slip: (-slip["wrong_runs"], -slip["runs"]))[:SLIPS]


def _fields(outcome: Outcome, slip: Slip, before: str) -> dict[str, Any]:
    place = {"size": outcome.size, "problem": outcome.problem}
    return place | {name: getattr(slip, name) for name in ("token", before, "expected", "got")}
