from random import Random

import pytest
from datasets import Dataset
from tiny_text import chat_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from pencil_hf import bundled_model, chat_prompt_ids, evaluate, word_tokenizer
from pencil_hf.core.markers import marker_ids
from pencil_hf.core.sequence import SamplingParams, Sequence
from pencil_hf.evaluation.cases import RowReader
from pencil_hf.evaluation.scoring import wilson_interval
from pencil_hf.experiments.problems import problems_by_size
from pencil_hf.solving import Solver
from pencil_hf.tasks.setting import Setting
from pencil_hf.tasks.vocabulary import surviving


@pytest.fixture(scope="module")
def stock():
    folder = bundled_model("qbf")
    return AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)


@pytest.fixture
def rows():
    """Problems on which the bundled model writes the reference trace."""
    setting = Setting("qbf")
    formulas = [setting.problems.paper_problem(Random(seed), 3 + seed % 2) for seed in range(4)]
    texts = [(f.size, " ".join(setting.prompt(f)[1:]), " ".join(setting.completion(f)[:-1])) for f in formulas]
    return [dict(zip(("size", "prompt", "completion"), text, strict=True)) for text in texts]


def test_wilson_intervals_match_the_textbook():
    assert wilson_interval(100, 100) == pytest.approx((0.963, 1.0), abs=1e-3)
    assert wilson_interval(50, 100) == pytest.approx((0.404, 0.596), abs=1e-3)


def test_any_model_is_scored_on_a_data_set(stock, rows):
    result = evaluate(*stock, Dataset.from_list(rows))
    assert (result["accuracy"], result["trace_rate"], result["slips"]) == (1, 1, [])
    assert {size: cell["problems"] for size, cell in result["by_size"].items()} == {3: 2, 4: 2}


def test_an_answer_or_a_check_goes_before_the_completion(stock, rows):
    answers = [" ".join(surviving(row["completion"].split())) for row in rows]
    bare = [{"prompt": row["prompt"], "answer": answer} for row, answer in zip(rows, answers, strict=True)]
    assert (result := evaluate(*stock, bare))["accuracy"] == 1
    assert result["trace_rate"] is None
    assert evaluate(*stock, [rows[0] | {"answer": "x1"}, rows[1]])["accuracy"] == 0.5
    seen = []
    assert evaluate(*stock, rows, check=lambda row, answer: seen.append(answer))["accuracy"] == 0
    assert sorted(seen) == sorted(answers)
    with pytest.raises(ValueError, match="Row 1: it needs a 'completion' or an 'answer'"):
        evaluate(*stock, [rows[0], {"prompt": rows[1]["prompt"]}])


def test_a_slip_has_its_live_context_and_lowers_the_trace_rate(stock, rows):
    prompt, words = rows[0]["prompt"].split(), rows[0]["completion"].split()
    at = next(i for i in range(words.index("[RETURN]") + 1, len(words)) if not words[i].startswith("["))
    came, words[at] = words[at], "conflict"
    result = evaluate(*stock, [rows[0] | {"completion": " ".join(words), "answer": "x1"}] * 2)
    assert result["trace_rate"] == 1 - 1 / (len(prompt) + len(words) + 2)
    [slip] = result["slips"]
    assert (slip["runs"], slip["wrong_runs"], slip["token"], slip["expected"], slip["got"]) == (
        2,
        2,
        at,
        "conflict",
        came,
    )
    assert slip["context"].split()[1:] == surviving(prompt + words[:at]) != prompt + words[:at]


def test_an_unfinished_run_is_wrong():
    solver = Solver.load("sat")
    result = evaluate(solver, [solver.setting.problems.paper_problem(Random(0), 5)], budget=20)
    assert (result["accuracy"], result["unfinished"], result["max_tokens"]) == (0, 1, 20)


@pytest.mark.parametrize("mode, closer", [("pencil", "[RETURN]"), ("cot", "<|return|>")])
def test_a_run_that_ends_inside_a_call_is_wrong(mode, closer):
    tokenizer = word_tokenizer(["#1", "end", "x1", "True", "<|return|>"])
    closed, left_open = f"[CALL] x1 [SEP] True {closer}", "[CALL] x1 True"

    def is_right(reference, written):
        row = {"prompt": "#1 end", "completion": reference}
        case = RowReader(tokenizer, mode).case(row, lambda _, answer: answer.endswith("True"), None)
        run = Sequence(case.prompt, marker_ids(tokenizer), SamplingParams())
        for token in [*tokenizer.convert_tokens_to_ids(written.split()), tokenizer.eos_token_id]:
            run.append(token)
        return case.is_right(run)

    assert is_right(closed, closed) and is_right(left_open, left_open)
    assert not is_right(closed, left_open)


def test_a_run_is_judged_even_if_the_solvers_trace_is_too_long_to_write_out(monkeypatch):
    solver = Solver.load("sat")
    monkeypatch.setattr(Setting, "reference", lambda *_: None)
    result = evaluate(solver, [solver.setting.problems.paper_problem(Random(0), 5)])
    assert (result["accuracy"], result["trace_rate"], result["first_wrong_step"]) == (1, 0, None)


def test_no_problems_make_no_runs():
    assert Solver.load("sat").run([]) == []


def test_fresh_test_problems_are_all_different():
    setting = Setting("puzzle")
    [puzzles] = problems_by_size(setting, None, range(5, 6), 20, varied=True).values()
    assert len({puzzle.fingerprint() for puzzle in puzzles}) == 20


def test_a_chat_that_ends_with_a_question_is_all_prompt():
    tokenizer, texts = chat_tokenizer("qwen2_5", "<|im_end|>"), ["1+1?", "2", "3+4?"]
    messages = [
        {"role": role, "content": text} for role, text in zip(["user", "assistant", "user"], texts, strict=True)
    ]
    case = RowReader(tokenizer, "pencil").case({"messages": messages, "answer": 7}, None, None)
    assert (case.prompt, case.reference, case.budget) == (chat_prompt_ids(tokenizer, messages), None, 2_000_000)
