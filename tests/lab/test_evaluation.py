from random import Random

import pytest

from pencil_hf.evaluation import evaluate, judge, wilson_interval
from pencil_hf.solving import Run, Solver
from pencil_hf.tasks.setting import Setting


def test_wilson_intervals_match_the_textbook():
    assert wilson_interval(100, 100) == pytest.approx((0.963, 1.0), abs=1e-3)
    assert wilson_interval(50, 100) == pytest.approx((0.404, 0.596), abs=1e-3)


def test_a_slip_is_located_and_lowers_the_trace_rate():
    setting = Setting("sat")
    formula = setting.problems.paper_problem(Random(0), 3)
    words = setting.completion(formula)
    expected, words[5] = words[5], "conflict"
    outcome = judge(setting, formula, Run([0] * 10, None, formula.value(), "end", len(words), 0), words)
    assert outcome.right
    assert outcome.trace_rate == 1 - 1 / (10 + len(words))
    assert outcome.first_wrong_step == {
        "token": 5,
        "after": " ".join(words[:5]),
        "expected": expected,
        "got": "conflict",
    }


def test_an_unfinished_run_is_wrong():
    solver = Solver.load("sat")
    result = evaluate(solver, [solver.setting.problems.paper_problem(Random(0), 5)], budget=20)
    assert (result["accuracy"], result["unfinished"], result["max_tokens"]) == (0, 1, 20)
