import json
from dataclasses import replace
from itertools import permutations, product
from pathlib import Path
from random import Random

import pytest
from pysat.solvers import Minisat22
from transformers import AutoTokenizer

from pencil_hf import tokenize_traces
from pencil_hf.core.rule import replay
from pencil_hf.experiments.problems import draw
from pencil_hf.tasks import TASKS
from pencil_hf.tasks.formulas.formula import Formula
from pencil_hf.tasks.puzzle.puzzle import Clue
from pencil_hf.tasks.setting import MODES, Setting
from pencil_hf.tasks.task import TraceTooLongError
from pencil_hf.tasks.vocabulary import WORD_MARKERS

SETTINGS = [(task, style) for task in TASKS for style in ("stepwise", "paper")]


def sample(name, count, largest):
    task, rng = TASKS[name], Random(0)
    varied = [draw(task, rng, rng.randint(1, largest), varied=True, test=False) for _ in range(count)]
    return varied + [task.paper_problem(rng, rng.randint(3, largest)) for _ in range(count // 4)]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("name", "style"), SETTINGS)
def test_every_trace_ends_in_a_right_answer_in_known_words(name, style, mode):
    setting = Setting(name, style, mode)
    vocabulary = setting.new_tokenizer().get_vocab()
    for problem in sample(name, 120, 4 if name == "puzzle" else 7):
        prompt, completion = setting.prompt(problem), setting.completion(problem)
        assert vocabulary.keys() >= {*prompt, *completion}
        run = replay(prompt, completion, WORD_MARKERS)
        assert (run.reductions > 0) == (mode == "pencil")
        assert setting.problems.is_right(problem, answer := setting.answer(problem, run.context[len(prompt) :]))
        assignment = setting.assignment(problem, run.context[len(prompt) :])
        assert (assignment is not None) == (answer is True and (name, style) == ("sat", "stepwise"))
        assert assignment is None or problem.is_satisfied_by(assignment)


@pytest.mark.parametrize(("name", "style"), SETTINGS)
def test_no_trace_comes_back_to_an_earlier_context(name, style):
    setting = Setting(name, style)
    texts = [(setting.prompt(problem)[1:], setting.completion(problem)[:-1]) for problem in sample(name, 24, 4)]
    rows = [{"prompt": " ".join(prompt), "completion": " ".join(words)} for prompt, words in texts]
    assert len(tokenize_traces(rows, setting.new_tokenizer())) >= len(rows)  # it refuses one that does


@pytest.mark.parametrize(("name", "style"), SETTINGS)
def test_any_words_read_as_an_answer_or_none(name, style):
    setting, rng = Setting(name, style), Random(0)
    for problem in sample(name, 40, 3):
        words = replay([], setting.completion(problem), WORD_MARKERS).context
        del words[rng.randrange(len(words)) :]
        setting.problems.is_right(problem, answer := setting.answer(problem, words))
        assert answer is None or isinstance(answer, bool | dict)


@pytest.mark.parametrize("mode", ["pencil", "cot"])
def test_the_answer_of_an_inner_call_is_not_the_answer(mode):
    assert Setting("sat", mode=mode).answer(None, "[CALL] [CALL] x1=T [SEP] False <|endoftext|>".split()) is None


def impossible_puzzle(category):
    """Three values that are all neighbours, beside 44 ** 4 arrangements of the other categories."""
    categories = {name: [f"{name}{house}" for house in range(5)] for name in "abcde"}
    loose = [["not_at", f"{name}{house}", house + 1] for name in "abcde" if name != category for house in range(5)]
    ring = [["next", f"{category}{index}", f"{category}{(index + 1) % 3}"] for index in range(3)]
    return TASKS["puzzle"].from_record({"categories": categories, "clues": loose + ring})


def crowded_puzzle():
    """Six values in five houses, which only trying every arrangement shows."""
    clues = [["not_at", value, 6] for value in "abcdef"]
    return TASKS["puzzle"].from_record({"categories": {"letter": list("abcdef")}, "clues": clues})


@pytest.mark.parametrize("category", "ae")
def test_the_trace_does_not_meet_one_contradiction_under_every_other_guess(category):
    assert Setting("puzzle").completion(impossible_puzzle(category), limit=100_000)[-4] == "fail"


@pytest.mark.parametrize("category", "ae")
def test_the_check_finds_a_contradiction_without_trying_every_arrangement_of_the_rest(category):
    assert impossible_puzzle(category).is_right(False)


@pytest.mark.parametrize(("name", "style"), SETTINGS)
def test_a_trace_too_long_to_write_out_stops_at_the_limit(name, style):
    choices = [[variable, -variable] for variable in range(1, 19)]
    problem = {
        "sat": Formula.of([*choices, *product([19, -19], [20, -20])]),
        "qbf": Formula.of(choices[:12], [("a", variable) for variable in range(1, 13)]),
        "puzzle": crowded_puzzle() if style == "stepwise" else impossible_puzzle("e"),
    }[name]
    with pytest.raises(TraceTooLongError):
        Setting(name, style).completion(problem, limit=10_000)


def test_the_truth_table_agrees_with_an_independent_solver():
    values = []
    for formula in sample("sat", 200, 20):
        with Minisat22() as solver:
            for clause in formula.clauses:
                solver.add_clause(clause)
            values.append(solver.solve())
        assert formula.value() == values[-1]
    assert 0.25 < sum(values) / len(values) < 0.85


def test_the_truth_table_agrees_with_expanding_the_quantifiers():
    def expand(formula, prefix, facts):
        if not prefix:
            return all(facts.intersection(clause) for clause in formula.clauses)
        (kind, variable), *rest = prefix
        return (all if kind == "a" else any)(expand(formula, rest, facts | {x}) for x in (variable, -variable))

    for formula in sample("qbf", 200, 7):
        assert formula.value() == expand(formula, formula.closed_prefix(), set())


def test_the_puzzle_search_finds_every_grid_and_no_other():
    for puzzle in sample("puzzle", 60, 3):
        rows = product(*map(permutations, puzzle.categories.values()))
        grids = [dict(zip(puzzle.categories, map(list, row), strict=True)) for row in rows]
        found = [puzzle.grid(places) for places in puzzle.solutions()]
        assert sorted(map(str, found)) == sorted(str(grid) for grid in grids if puzzle.is_right(grid))
        assert puzzle.is_right(False) == (not found)


def test_the_papers_distributions():
    rng = Random(0)
    formulas = [TASKS["sat"].paper_problem(rng, 10) for _ in range(200)]
    assert {(len(f.clauses), *{len({*map(abs, clause)}) for clause in f.clauses}) for f in formulas} == {(43, 3)}
    assert 80 < sum(formula.value() for formula in formulas) < 120
    formulas = [TASKS["qbf"].paper_problem(rng, 6) for _ in range(300)]
    assert {len(formula.clauses) for formula in formulas} == {12, 13, 14, 15}
    assert 70 < sum(formula.value() for formula in formulas) < 130
    assert all(len(list(TASKS["puzzle"].paper_problem(rng, 4).solutions())) == 1 for _ in range(20))


@pytest.mark.parametrize("name", TASKS)
def test_records_read_back(name):
    for problem in sample(name, 40, 5):
        assert TASKS[name].from_record(json.loads(json.dumps(problem.to_record()))) == problem


def test_the_splits_share_no_problem_even_where_there_are_few():
    task, rng = TASKS["qbf"], Random(0)
    train, test = (
        {task.fingerprint(draw(task, rng, 1, varied=True, test=test)) for _ in range(300)} for test in (False, True)
    )
    assert train.isdisjoint(test)
    kept_out = set(sorted(train, key=len)[:20])
    assert all(
        task.fingerprint(draw(task, rng, 1, varied=True, test=False, excluded=kept_out)) not in kept_out
        for _ in range(100)
    )


@pytest.mark.parametrize("name", TASKS)
def test_order_and_repeats_do_not_move_a_problem_across_the_split(name):
    task, rng, problems = TASKS[name], Random(0), sample(name, 40, 5)
    for problem in problems:
        if name == "puzzle":
            swapped = [Clue("right", b, a) if kind == "left" else Clue(kind, a, b) for kind, a, b in problem.clues]
            twin = replace(problem, clues=rng.sample(swapped * 2, 2 * len(swapped)))
        else:
            doubled = [clause[::-1] * 2 for clause in problem.clauses * 2]
            twin = replace(problem, clauses=rng.sample(doubled, len(doubled)))
        assert task.fingerprint(twin) == task.fingerprint(problem)
    assert len(set(map(task.fingerprint, problems))) > 40


@pytest.mark.parametrize(("name", "size", "limit"), [("sat", 20, 100), ("qbf", 12, 60), ("puzzle", 6, 50)])
def test_training_goes_past_the_limits_in_known_words_and_tests_stay_within_them(name, size, limit):
    setting, rng = Setting(name, max_size=size), Random(0)
    vocabulary, longest = setting.new_tokenizer().get_vocab(), {}
    for past_limits in (False, True):
        kind = "repeats"
        problems = [
            draw(setting.problems, rng, size, varied=kind, test=False, past_limits=past_limits) for _ in range(150)
        ]
        prompts = [setting.prompt(problem, past_limits=past_limits) for problem in problems]
        assert vocabulary.keys() >= {word for prompt in prompts for word in prompt}
        longest[past_limits] = max(int(prompt[-3].removeprefix("#")) - 1 for prompt in prompts)
    assert longest == {False: limit, True: limit * 11 // 10}


@pytest.mark.parametrize(
    ("kind", "houses"),
    [
        ("gap2", [(1, 4), (4, 1)]),
        ("after", [(2, 1), (3, 1), (3, 2), (4, 1), (4, 2), (4, 3)]),
        ("not_same", list(permutations(range(1, 5), 2))),
    ],
)
def test_what_the_clue_kinds_mean(kind, houses):
    puzzle = TASKS["puzzle"].from_record(
        {"categories": {"x": list("abcd"), "y": list("efgh")}, "clues": [[kind, "a", "e"]]}
    )
    grids = map(puzzle.grid, puzzle.solutions())
    assert {(grid["x"].index("a") + 1, grid["y"].index("e") + 1) for grid in grids} == set(houses)


def test_an_assignment_is_read_in_the_formulas_own_numbers_and_checked():
    formula, setting = Formula.of([[7, 30], [-30]]), Setting("sat")
    rest = [word for variable in range(3, 21) for word in (f"x{variable}", f"x{variable}=F")]
    assert setting.assignment(formula, ["x1", "x1=T", "x2", "x2=F", *rest, "True"]) == [7, -30]
    assert formula.is_satisfied_by([7, -30])
    assert not formula.is_satisfied_by([7, -30, 30])
    for words in ("x1 x1=F x2 x2=F", "x1 x1=T", "x2 x2=F x1 x1=T", ""):
        assert not formula.is_satisfied_by(setting.assignment(formula, [*words.split(), *rest, "True"]))


def test_the_stated_range_holds_the_widest_formula_of_ten_variables():
    formula = Formula.of([[*range(1, 11), *range(-10, 0)] * 2] * 50)
    for name in ("sat", "qbf"):
        setting = Setting(name)
        assert replay(setting.prompt(formula), setting.completion(formula), WORD_MARKERS).peak_context < 2048
        with pytest.raises(ValueError, match=r"too large: 30 variables.*up to \d+ variables"):
            setting.prompt(Formula.of([range(1, 31)]))


@pytest.mark.parametrize(("name", "style"), SETTINGS)
def test_the_saved_tokenizers_are_in_step(name, style):
    saved = AutoTokenizer.from_pretrained(Path(__file__).parents[2] / "tokenizer" / f"{name}-{style}")
    setting = Setting(name, style)
    assert saved.get_vocab() == setting.new_tokenizer().get_vocab(), "run `make tokenizers`"
    problem = setting.problems.paper_problem(Random(0), 3)
    words = setting.prompt(problem) + setting.completion(problem)
    assert saved.convert_ids_to_tokens(saved(" ".join(words[1:]))["input_ids"]) == words
