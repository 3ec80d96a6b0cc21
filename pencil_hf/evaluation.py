"""Measures a model by its own generation."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import sqrt
from operator import eq
from statistics import fmean
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object

from .solving import Run, Solver
from .tasks.setting import Setting
from .tasks.task import DEFAULT_BUDGET

# Problems in one call of `generate`: enough to keep its queue full, few enough that their traces fit in memory.
BATCH = 128
SHOWN_BEFORE = 12


@dataclass
class Outcome:
    """How one run compares with the truth and with the solver's trace."""

    right: bool
    finished: bool
    trace_rate: float
    generated_tokens: int
    peak_context: int
    first_wrong_step: dict[str, Any] | None


def evaluate(
    solver: Solver,
    problems: Sequence[Any],
    *,
    budget: int = DEFAULT_BUDGET,
    on_progress: Callable[[int], None] = lambda count: None,
) -> dict[str, Any]:
    """Accuracy with its 95% interval, trace rate, lengths and the first wrong step. An unfinished run is wrong.

    Under `accelerate launch` the problems are split between the processes, and each gets the whole result.
    """
    if not problems:
        raise ValueError("there are no problems to evaluate on")
    return summarize(outcomes(solver, problems, budget=budget, on_progress=on_progress))


def outcomes(
    solver: Solver,
    problems: Sequence[Any],
    *,
    budget: int = DEFAULT_BUDGET,
    on_progress: Callable[[int], None] = lambda count: None,
) -> list[Outcome]:
    """Runs the model on each problem, and judges the run."""
    judged = []
    with PartialState(cpu=solver.model.device.type == "cpu").split_between_processes(list(problems)) as share:
        for start in range(0, len(share), BATCH):
            batch = share[start : start + BATCH]
            for problem, run in zip(batch, solver.run(batch, budget=budget, trace=True), strict=True):
                words = solver.tokenizer.convert_ids_to_tokens(run.trace)
                judged.append(judge(solver.setting, problem, run, words))
            on_progress(len(batch))
    return gather_object(judged)


def judge(setting: Setting, problem: Any, run: Run, words: list[str]) -> Outcome:
    """Compares a run, whose trace is `words`, with the exact check and the solver's trace."""
    expected, prompt = setting.reference(problem, len(words)) or [], len(run.prompt_ids)
    matches = list(map(eq, words, expected))
    wrong = None
    if False in matches:
        index = matches.index(False)
        after = " ".join(expected[max(0, index - SHOWN_BEFORE) : index])
        wrong = {"token": index, "after": after, "expected": expected[index], "got": words[index]}
    return Outcome(
        right=run.is_right(setting, problem),
        finished=run.stop_reason == "end",
        # The paper's measure: agreeing positions of the whole text, prompt included, over the longer length.
        trace_rate=(prompt + sum(matches)) / (prompt + max(len(words), len(expected))) if expected else 0.0,
        generated_tokens=run.generated_tokens,
        peak_context=run.peak_context,
        first_wrong_step=wrong,
    )


def wilson_interval(right: int, count: int, z: float = 1.96) -> tuple[float, float]:
    """The 95% interval of a proportion, which stays honest at 0 and at 100%."""
    centre = (right + z * z / 2) / (count + z * z)
    margin = z * sqrt(right * (count - right) / count + z * z / 4) / (count + z * z)
    return max(0.0, centre - margin), min(1.0, centre + margin)


def summarize(outcomes: list[Outcome]) -> dict[str, Any]:
    count, right = len(outcomes), sum(outcome.right for outcome in outcomes)
    departures = [
        {"problem": index, **outcome.first_wrong_step}
        for index, outcome in sorted(enumerate(outcomes), key=lambda pair: pair[1].right)
        if outcome.first_wrong_step
    ]
    return {
        "problems": count,
        "accuracy": right / count,
        "interval": wilson_interval(right, count),
        "unfinished": sum(not outcome.finished for outcome in outcomes),
        "trace_rate": fmean(outcome.trace_rate for outcome in outcomes),
        "exact_traces": fmean(outcome.trace_rate == 1 for outcome in outcomes),
        "mean_tokens": fmean(outcome.generated_tokens for outcome in outcomes),
        "max_tokens": max(outcome.generated_tokens for outcome in outcomes),
        "peak_context": max(outcome.peak_context for outcome in outcomes),
        "first_wrong_step": departures[0] if departures else None,
    }
