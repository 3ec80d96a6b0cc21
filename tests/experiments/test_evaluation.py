from random import Random

import pytest

from pencil_hf.evaluation import evaluate, judge, wilson_interval
from pencil_hf.experiments.problems import problems_by_size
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


def test_a_run_is_judged_even_if_the_solvers_trace_is_too_long_to_write_out(monkeypatch):
    monkeypatch.setattr("pencil_hf.tasks.setting.MAX_REFERENCE_TOKENS", 10)
    setting = Setting("sat", "paper")
    formula = setting.problems.paper_problem(Random(0), 5)
    run, words = Run([0] * 10, None, formula.value(), "end", 0, 0), setting.completion(formula)
    assert judge(setting, formula, run, words).trace_rate == 1
    outcome = judge(setting, formula, run, words[:5])
    assert (outcome.right, outcome.trace_rate, outcome.first_wrong_step) == (True, 0, None)


def test_no_problems_make_no_runs():
    assert Solver.load("sat").run([]) == []


def test_fresh_test_problems_are_all_different():
    setting = Setting("puzzle")
    [puzzles] = problems_by_size(setting, None, range(5, 6), 20, varied=True).values()
    assert len({puzzle.fingerprint() for puzzle in puzzles}) == 20
