import csv
import errno
import json
import shutil
import subprocess
import sys
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from pencil_hf import Engine, bundled_model, enable_pencil, small_gpt2
from pencil_hf.cli import app
from pencil_hf.solving import Solver
from pencil_hf.tasks import TASKS
from pencil_hf.tasks.setting import Setting

PROBLEMS = Path(__file__).parents[2] / "examples" / "problems"


def pencil(*arguments, input=None):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], input=input, catch_exceptions=False)
    return result, [json.loads(line) for line in result.stdout.splitlines()]


def test_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"pencil-hf {version('pencil-hf')}\n"


def test_help_imports_no_heavy_library():
    code = "import sys, pencil_hf.cli; print({'torch', 'transformers', 'datasets', 'numpy'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "set()"


def test_solve_answers_each_kind_of_file_and_goes_on_past_a_bad_one(tmp_path):
    (tmp_path / "cut.cnf").write_text("p cnf 2 2\n1 2 0\n")
    files = [PROBLEMS / "pigeons.cnf", tmp_path / "cut.cnf", tmp_path / "absent.cnf", PROBLEMS / "game.qdimacs"]
    result, lines = pencil("solve", *files, PROBLEMS / "street.json", "--verbose")
    assert result.exit_code == 1
    assert [line["file"] for line in lines[:4]] == list(map(str, files))
    assert [line["answer"] for line in lines[:4]] == [False, None, None, True]
    assert "cut short" in lines[1]["error"]
    assert "No such file" in lines[2]["error"]
    assert lines[4]["answer"]["owner"] == ["Chloé", "Amir", "Dana", "Bo"]
    assert len(lines[0]["prompt_ids"]) < lines[0]["peak_context"] < lines[0]["generated_tokens"]


@pytest.mark.parametrize(("name", "answer"), [("pigeons.cnf", False), ("game.qdimacs", True)])
def test_a_problem_can_be_piped_in(name, answer):
    result, [line] = pencil("solve", "-", input=(PROBLEMS / name).read_bytes())
    assert (result.exit_code, line["file"], line["answer"]) == (0, "-", answer)


@pytest.mark.parametrize(
    ("text", "budget", "code", "lines"),
    [
        ("p cnf 70 2\n3 70 0\n-70 0\n", 1000, 10, ["s SATISFIABLE", "v 3 -70 0"]),
        ("p cnf 0 0\n", 1000, 10, ["s SATISFIABLE", "v 0"]),
        ("p cnf 1 2\n1 0\n-1 0\n", 1000, 20, ["s UNSATISFIABLE"]),
        ("p cnf 1 2\n1 0\n-1 0\n", 3, 0, ["s UNKNOWN"]),
        ("p cnf 2 1\na 1 0\ne 2 0\n1 2 0\n", 1000, 10, ["s cnf 1 2 1"]),
        ("p cnf 1 2\n1 0\n", 1000, 1, []),
    ],
)
def test_the_competitions_format(text, budget, code, lines):
    result = CliRunner().invoke(app, ["solve", "--competition", "-", "--max-tokens", str(budget)], input=text)
    assert (result.exit_code, [line for line in result.stdout.splitlines() if line[:2] != "c "]) == (code, lines)


@pytest.mark.parametrize("machine", ["1RB 1LB 1LA 1RH", "https://bbchallenge.org/1RB1LB_1LA1RZ"])
def test_a_spaced_machine_or_a_link_is_not_taken_for_a_file(machine):
    assert pencil("turing", machine)[1][0]["steps"] == 6


def test_a_size_with_too_few_problems_says_so(tmp_path):
    tokenizer = (setting := Setting("sat")).new_tokenizer()
    enable_pencil(model := small_gpt2(tokenizer, layers=1, width=8), tokenizer)
    model.config.pencil_task = setting.to_config()
    model.save_pretrained(tmp_path)
    _, lines = pencil("eval", tmp_path, "--sizes", "3-4", "--count", 30, "--max-tokens", 1)
    assert [(line["too_few"], 0 < line["problems"] < 30) for line in lines] == [(True, True), (False, False)]


def test_a_satisfiable_formula_gets_its_assignment_in_its_own_numbers():
    text = "p cnf 70 3\n3 70 0\n-70 0\n-3 12 0\n"
    assert pencil("solve", "-", input=text)[1][0]["assignment"] == [3, 12, -70]
    assert "assignment: 3 12 -70\n" in CliRunner().invoke(app, ["solve", "-"], input=text).stdout


def test_a_right_verdict_with_a_false_assignment_is_no_answer(monkeypatch):
    monkeypatch.setattr(Setting, "assignment", lambda *arguments: [-1])
    result, [line] = pencil("solve", "-", input="p cnf 1 1\n1 0\n")
    assert (result.exit_code, line["model_answer"], line["answer"], line["assignment"]) == (1, True, None, None)


def test_a_result_is_ready_before_a_longer_run_has_finished():
    solver, passes = Solver.load("sat"), []
    problems = [TASKS["sat"].parse("p cnf 1 1\n0\n"), TASKS["sat"].read(PROBLEMS / "pigeons.cnf")]
    step = Engine.step
    with patch.object(Engine, "step", lambda engine: passes.append(1) or step(engine)):
        seen = [(run.answer, len(passes)) for run in solver.stream(problems)]
    assert [answer for answer, _ in seen] == [False, False]
    assert 5 * seen[0][1] < seen[1][1]


def test_a_loop_is_the_models_failure(tmp_path):
    """A model that takes [SEP] and then [RETURN] to follow each [CALL] comes back to its prompt for ever."""
    tokenizer = (setting := Setting("sat", max_size=20)).new_tokenizer()
    enable_pencil(model := small_gpt2(tokenizer, layers=1, width=8), tokenizer)
    model.config.pencil_task = setting.to_config()
    cycle = tokenizer.convert_tokens_to_ids(["<|endofprompt|>", "[CALL]", "[SEP]", "[RETURN]"])
    for name, weight in model.named_parameters():
        weight.data.fill_(name.endswith("ln_f.weight"))
    for channel, (word, following) in enumerate(pairwise(cycle)):
        model.transformer.wte.weight.data[word, channel] = model.lm_head.weight.data[following, channel] = 1
    model.save_pretrained(tmp_path)
    output = CliRunner().invoke(app, ["solve", str(PROBLEMS / "pigeons.cnf"), "--model", str(tmp_path)]).output
    assert "the model failed" in output
    assert "--max-tokens" not in output


def test_an_unfinished_run_gives_no_answer():
    result, [line] = pencil("solve", PROBLEMS / "pigeons.cnf", "--max-tokens", 50)
    assert result.exit_code == 1
    assert (line["model_answer"], line["answer"], line["stop_reason"]) == (None, None, "budget")


def test_a_wrong_model_is_caught_by_the_check(tmp_path):
    solver = Solver.load("sat")
    verdicts = solver.tokenizer.convert_tokens_to_ids(["True", "False"])
    for table in (solver.model.get_input_embeddings(), solver.model.get_output_embeddings()):
        table.weight.data[verdicts] = table.weight.data[verdicts[::-1]]
    solver.model.save_pretrained(tmp_path)
    solver.tokenizer.save_pretrained(tmp_path)
    result, [line] = pencil("solve", PROBLEMS / "pigeons.cnf", "--model", tmp_path)
    assert (result.exit_code, line["model_answer"], line["answer"]) == (1, True, None)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["solve", "f.cnf", "--model", "nowhere"], "is not a model"),
        (["eval", "sat", "--problems", "f.jsonl", "--varied"], "cannot be used with"),
        (["eval", "runs/absent"], "is not a model"),
        (["data", "chess", "out.jsonl"], "unknown task"),
        (["data", "sat", "out.jsonl", "--sizes", "9-3"], "rising range"),
        (["train", "chess"], "unknown recipe"),
        (["train", "sat", "--stretch", "2"], "gpt2 has none"),
        (["train", "sat", "--sizes", "30"], "up to 20"),
        (["train", "sat", "--width", "50"], "width"),
        (["eval", "qbf", "--sizes", "15"], "too large"),
        (["solve", "f.cnf", "--competition"], "no --json"),
        (["solve", "f.cnf", "--device", "abacus"], "cannot use the device abacus"),
        (["eval", "sat", "--device", "cuda:99"], "cannot use the device cuda:99"),
        (["train", "sat", "--device", "meta"], "cannot use the device meta"),
        (["turing", "1RZ---", "--device", "abacus"], "cannot use the device abacus"),
        (["train", "sat", "--search", "5"], "needs a model to start from"),
    ],
)
def test_bad_arguments_get_one_line(arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result, lines = pencil(*arguments)
    assert (result.exit_code, lines) == (1, [])
    assert cause in result.stderr.splitlines()[-1]
    assert not any(tmp_path.iterdir())


def test_a_name_never_loads_another_model_than_the_one_meant(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(bundled_model("sat"), "sat")
    Path("sat/model.safetensors").write_bytes(b"cut short")
    assert "both a folder and a bundled model" in pencil("eval", "sat")[0].stderr
    assert "weights in ./sat are damaged" in pencil("eval", "./sat")[0].stderr
    Path("sat/config.json").rename("sat/adapter_config.json")
    assert "only an adapter" in pencil("eval", "./sat")[0].stderr
    assert "is not a model" in pencil("eval", "sat/typo")[0].stderr  # and is not looked up on the Hub
    assert pencil("solve", PROBLEMS / "pigeons.cnf", "--max-tokens", 5)[1][0]["generated_tokens"] == 5


def test_a_prompt_beyond_the_context_is_refused_and_the_other_files_are_tried(tmp_path):
    tokenizer = (setting := Setting("sat", max_size=20)).new_tokenizer()
    enable_pencil(model := small_gpt2(tokenizer, layers=1, width=8, context=16), tokenizer)
    model.config.pencil_task = setting.to_config()
    model.save_pretrained(tmp_path)
    (small := tmp_path / "small.cnf").write_text("p cnf 1 1\n1 0\n")
    files = PROBLEMS / "pigeons.cnf", PROBLEMS / "game.qdimacs", small
    _, lines = pencil("solve", *files, "--model", tmp_path, "--max-tokens", 5)
    assert "the model takes up to 16" in lines[0]["error"]
    assert "the model is for sat" in lines[1]["error"]
    assert lines[2]["generated_tokens"] > 0


def test_a_problem_beyond_the_range_is_named_by_its_line(tmp_path):
    (file := tmp_path / "f.jsonl").write_text(f'{{"clauses": [[1]]}}\n{{"clauses": [{list(range(1, 31))}]}}\n')
    assert "f.jsonl, line 2: too large" in pencil("eval", "sat", "--problems", file)[0].stderr
    assert pencil("eval", "sat", "--problems", file, "--sizes", 1)[1][0]["problems"] == 1


def test_control_codes_in_files_and_names_do_not_reach_the_terminal(tmp_path):
    code = "\x1b]0title\x07"
    (machine := tmp_path / "machine.tm").write_text(f"0 _ 1 r halt{code}\n")
    (puzzle := tmp_path / "f.json").write_text(json.dumps({"categories": {"a": [code]}, "clues": []}))
    for arguments in ["solve", f"{code}\udcff.cnf"], ["solve", str(puzzle)], ["eval", code], ["turing", str(machine)]:
        output = CliRunner().invoke(app, arguments, catch_exceptions=False).output
        assert "\\x1b]0" in output
        assert not {"\x1b", "\x07"} & set(output)


def test_a_name_that_the_output_cannot_hold_is_spelled_out(tmp_path):
    (file := tmp_path / "é.cnf").write_text("p cnf 1 1\n1 0\n")
    assert "\\xe9.cnf: satisfiable" in CliRunner(charset="ascii").invoke(app, ["solve", str(file)]).stdout


def test_a_closed_pipe_is_no_error(monkeypatch):
    def closed(*arguments, **options):
        raise BrokenPipeError(errno.EPIPE, "Broken pipe")

    monkeypatch.setattr(sys.modules["pencil_hf.cli.data"], "write_examples", closed)
    assert "error" not in pencil("data", "sat", "out.jsonl")[0].stderr


@pytest.mark.parametrize(("task", "least"), [("sat", 0.7), ("qbf", 1)])
def test_the_models_of_the_papers_traces_load_and_solve(task, least):
    model = Path(__file__).parents[2] / "models" / f"{task}-paper-trace"
    _, [scores] = pencil("eval", model, "--sizes", 4, "--count", 20, "--max-tokens", 3000)
    assert scores["problems"] == 20 and scores["accuracy"] >= least


@pytest.mark.parametrize("task", TASKS)
def test_each_bundled_model_is_right_on_fresh_test_problems(task, tmp_path):
    pencil("data", task, tmp_path / "test.jsonl", "--test", "--count", 20, "--sizes", "3-4", "--workers", 1)
    _, lines = pencil("eval", task, "--problems", tmp_path / "test.jsonl")
    assert sum(line["problems"] for line in lines) == 20
    assert all(line["accuracy"] == 1 for line in lines)


@pytest.mark.parametrize("task", TASKS)
def test_each_bundled_model_is_a_small_stock_gpt2(task):
    folder = bundled_model(task)
    model = AutoModelForCausalLM.from_pretrained(folder)
    assert type(model).__name__ == "GPT2LMHeadModel"
    assert model.num_parameters() <= 3_200_000
    assert sum(file.stat().st_size for file in folder.rglob("*")) <= 8_000_000
    assert AutoTokenizer.from_pretrained(folder).get_vocab() == Solver.load(task).setting.new_tokenizer().get_vocab()


def test_every_real_file_gets_the_right_answer_or_a_cause(corpus):
    with (corpus / "SOURCES.tsv").open() as sources:
        rows = list(csv.DictReader(sources, delimiter="\t"))
    rows = [row for row in rows if row["file"].startswith(("cnf/", "qdimacs/", "zebra/"))]
    _, lines = pencil("solve", *(corpus / row["file"] for row in rows))
    for row, line in zip(rows, lines, strict=True):
        if row["file"].startswith("zebra/"):
            assert line["answer"] == json.loads((corpus / row["file"]).read_text())["solution"], row["file"]
        elif row["expected"] == "REFUSED":
            assert "cut short" in line["error"]
        elif int(row["notes"].split()[0]) > 20:
            assert "too large" in line["error"]
        else:
            assert line["model_answer"] is line["answer"] is (row["expected"] in ("SAT", "TRUE")), row["file"]
