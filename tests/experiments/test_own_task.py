"""A task in one file, through the commands and through Python."""

import json
import sys
from dataclasses import replace
from itertools import islice
from pathlib import Path
from random import Random

import pytest
import torch
from transformers import AutoTokenizer
from typer.testing import CliRunner

from pencil_hf import dry_run, evaluate, evaluate_task, train_task, word_tokenizer
from pencil_hf.cli import app
from pencil_hf.experiments import own_training, schedule
from pencil_hf.experiments.history import read_history
from pencil_hf.experiments.recipes import Recipe
from pencil_hf.tasks.own import OwnTask, fingerprint, in_mode, split_of
from pencil_hf.traces.encoding import TraceEncoder

EXAMPLES = sorted((Path(__file__).parents[2] / "examples" / "tasks").glob("*.py"))
# The first letter of a word. Size 3 brings a word that the smaller sizes lack.
FIRST = """
import random
import pencil_hf as pencil

SIZES = range(1, 3)

@pencil.traced(call=lambda word: " first")
def first(word):
    return word[0]

def example(rng, size):
    word = random.choices("abcdef", k=size + 2) + ["z"] * (size > 2)
    with pencil.Trace() as trace:
        first(word)
    return {"prompt": " ".join(word) + " ?", "completion": str(trace)}
"""
TINY = {"layers": 1, "width": 32, "rows": 16}


def pencil(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def written(folder, text, encoding="utf-8"):
    (folder / "task.py").write_bytes(text.encode(encoding))
    return folder / "task.py"


@pytest.fixture(scope="module", autouse=True)
def quick():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schedule, "INTERVAL", 30)
        patch.setattr(own_training, "VOCABULARY_SAMPLE", (200, 10**6))
        patch.setattr(own_training, "VALIDATION_SAMPLE", (12, 10**6))
        yield


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return written(tmp_path_factory.mktemp("task"), FIRST)


@pytest.fixture(scope="module")
def run(task):
    result = pencil("train", task, "--output", task.parent / "run", "--layers", 1, "--width", 32, "--rows", 16)
    assert "The task is learned" in result.stderr
    return task.parent / "run"


def test_training_stops_once_the_task_is_learned_and_names_no_code(run, task):
    assert read_history(run)[-1]["step"] < 1000
    assert evaluate_task(run, task, count=20)["accuracy"] == 1
    assert not any(str(task.parent).encode() in file.read_bytes() for file in run.glob("*.*") if file.is_file())
    assert "task.py" not in (run / "config.json").read_text()
    assert "give --task" in pencil("eval", run).stderr


def test_an_interrupted_run_stops_where_an_unbroken_one_does(run, task, tmp_path):
    def interrupt(entry):
        if entry["step"] == read_history(run)[-1]["step"]:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_task(task, tmp_path, on_evaluation=interrupt, **TINY)
    with pytest.raises(ValueError, match="task files"):
        train_task(written(task.parent / "run", FIRST.replace("word[0]", "word[1]")), tmp_path, resume=True, **TINY)
    (run / "task.py").unlink()
    resumed = train_task(task, tmp_path, resume=True, **TINY)
    torch.testing.assert_close(resumed.state_dict(), type(resumed).from_pretrained(run).state_dict(), atol=0, rtol=0)


def test_a_run_stalls_when_its_loss_stops_falling():
    def plan(losses):
        steps = schedule.Schedule(Recipe("task", 10_000, until_learned=True), 100, None)
        steps._plan(
            [{"step": 300 * n, "eval_loss": loss, "eval_wrong_tokens": 0.1} for n, loss in enumerate(losses, 1)]
        )
        return steps.reason, steps.end, steps.factor(steps.end)

    assert plan([1] * 20) == ("stalled", 3000, 0)
    assert plan([0.9**n for n in range(20)]) == ("limit", 10_000, 0)


def test_eval_says_why_and_opens_a_slip(run, task, tmp_path, monkeypatch):
    monkeypatch.setattr("webbrowser.open", (opened := []).append)
    other = written(tmp_path, FIRST.replace("word[0]", "word[1]"))
    result = pencil("eval", run, "--task", other, "--sizes", "2-3", "--count", 10, "--open")
    assert "words that the model lacks: z" in result.stdout
    assert "was due and" in result.stdout
    assert (run / "report" / "accuracy.png").read_bytes().startswith(b"\x89PNG")
    assert opened == [(run / "report" / "slip-1.html").as_uri()]
    assert '"agreed":3' in (run / "report" / "slip-1.html").read_text()

    lines = pencil("eval", run, "--task", task, "--json").stdout.splitlines()
    assert [(line["size"], line["too_few"], line["accuracy"]) for line in map(json.loads, lines)] == [
        (1, True, 1),
        (2, True, 1),
    ]
    assert not (run / "report" / "slip-1.html").exists()


def test_a_check_in_the_file_judges_the_answer(run, tmp_path):
    checked = FIRST.replace("word[0]", "word[1]") + "def check(row, answer):\n    return answer in row['prompt']"
    assert evaluate_task(run, written(tmp_path, checked), count=5)["accuracy"] == 1
    # The model's letters make this one raise.
    checked = FIRST.replace("word[0]", "'?'") + "def check(row, answer):\n    return {'?': True}[answer]"
    assert evaluate_task(run, written(tmp_path, checked), count=5)["accuracy"] == 0


def test_held_out_bit_strings_have_nothing_in_common():
    for ending in "=", "->", "":
        rows = ({"prompt": f"{' '.join(f'{number:09b}')} {ending}"} for number in range(512))
        test = [row["prompt"].split()[:9] for row in rows if split_of(row) == "test"]
        assert all(set(column) == {"0", "1"} for column in zip(*test, strict=True))
        assert {bits.count("1") % 2 for bits in test} == {0, 1}


@pytest.mark.parametrize("keyword", ["import", "lazy import"])
def test_each_task_has_its_own_helpers_and_keys(keyword, tmp_path, capsys):
    text = keyword + " random, tabnanny\nprint(KEY := random.random())\nexample = lambda *_: tabnanny.R | {'key': KEY}"
    rows = []
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "deeper.py").write_text(f"NAME = '{name}'")
        helper = f"{keyword} deeper\nR = dict(prompt=deeper.NAME, completion='')"
        (tmp_path / name / "tabnanny.py").write_text(helper)  # which hides a standard module
        rows.append(OwnTask.load(written(tmp_path / name, text)).row(Random(0), 1))
    assert [row["prompt"] for row in rows] == ["a", "b"]
    assert rows[0]["key"] == rows[1]["key"]
    assert not capsys.readouterr().out


def test_a_rare_impossible_trace_stops_training(run):
    task = OwnTask.load(lambda rng, size: {"prompt": rng.choice("abcdef"), "completion": "[CALL] a [SEP][RETURN] b"})
    with pytest.raises(ValueError, match="a live context recurs"):
        own_training.OwnRows(Recipe("task", 1), task, AutoTokenizer.from_pretrained(run))[0]


@pytest.mark.parametrize(("mode", "tokens"), [("cot", 6), ("answer", 2)])
def test_the_controls_erase_nothing(mode, tokens, task, tmp_path):
    model = train_task(task, tmp_path, mode=mode, **TINY)
    rows = [{"prompt": "b a c d ?", "answer": "b"}]
    assert evaluate(model, AutoTokenizer.from_pretrained(tmp_path), rows, budget=20)["accuracy"] == 1
    result = evaluate_task(tmp_path, task, sizes=2, count=10)
    assert (result["accuracy"], result["max_tokens"], result["peak_context"]) == (1, tokens, 6 + tokens)


def test_training_never_draws_a_held_out_prompt(run, task):
    own, tokenizer = OwnTask.load(task), AutoTokenizer.from_pretrained(run)
    rows = own_training.OwnRows(Recipe("task", 2000, min_size=1, max_size=1, rows=1), own, tokenizer)
    trained = {tokenizer.decode(rows[index]["input_ids"][1:5]) for index in range(len(rows))}
    validation, test = ({fingerprint(row) for row in split} for split in (rows.validation(), own.test_rows(1)))
    assert len(trained) + len(validation) + len(test) == len(trained | validation | test) > 200
    assert validation
    assert test


def test_data_and_view_take_the_file(run, task, tmp_path):
    for name, options in {"a": ["--workers", 1], "b": ["--workers", 2], "test": ["--test"]}.items():
        assert pencil("data", task, tmp_path / f"{name}.jsonl", "--count", 40, *options).exit_code == 0
    a, b, test = ([json.loads(line) for line in file.read_text().splitlines()] for file in sorted(tmp_path.iterdir()))
    assert a == b
    assert not {row["prompt"] for row in a} & {row["prompt"] for row in test}
    assert pencil("view", task, "--model", run, "--row", 1, "--output", tmp_path / "page.html").exit_code == 0
    page = (tmp_path / "page.html").read_text()
    assert list(islice(OwnTask.load(task).test_rows(2), 2))[1]["prompt"] in page
    assert '"agreed":null' in page


@pytest.mark.parametrize("encoding", ["utf-8-sig", "latin-1"])
def test_a_task_file_may_be_saved_as_python_allows(encoding, task, tmp_path):
    text = f"# coding: {encoding.removesuffix('-sig')}\n# é\n{FIRST}".replace("\n", "\r\n")
    assert OwnTask.load(written(tmp_path, text, encoding)).row(Random(0), 1) == OwnTask.load(task).row(Random(0), 1)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a worker has to import the task")
def test_workers_take_a_local_function_and_change_nothing(task, tmp_path):
    example = OwnTask.load(task).example
    alone, helped = (
        train_task(lambda rng, size: example(rng, size), tmp_path / str(workers), steps=3, workers=workers, **TINY)
        for workers in (0, 1)
    )
    torch.testing.assert_close(helped.state_dict(), alone.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1 / 0", "task.py, line 3: example(rng, 1) raised ZeroDivisionError"),
        ("return (", "SyntaxError"),
        ("return 'text'", "must return a dict"),
        ("return row(os.urandom(4).hex(), 'a')", "take all that is random from rng"),
        ("return row(rng.randrange(10**6), 'a')", "still bring new words"),
        ("return row('same', 'a')", "too few different prompts"),
        ("return row(rng.randrange(20), '[CALL] a [SEP][RETURN] b')", "cannot be learned"),
        ("return row(rng.randrange(20), rng.choice('ab'))", "define check(row, answer)"),
        ("return row(' '.join(set('abcdefghijklmnop')) + f' {rng.randrange(9)}', 'a')", "loop over sorted sets"),
        ("return row(rng.randrange(9), '1 2') | {'answer': [1, 2]}", "leaves '1 2', but its 'answer' is '[1, 2]'"),
        ("return row(rng.randrange(9), 'a')\ndef check(row, answer): assert answer == 'a'", "it gives None for 'a'"),
        ("return row(rng.randrange(9), 'a')\ndef check(grid, cell): return True", "accepts nonsense"),
        ("raise SystemExit", "raised SystemExit"),
    ],
)
def test_a_task_that_cannot_be_learned_is_refused_before_training(body, message, tmp_path):
    text = f"import os\ndef example(rng, size):\n    {body}\nrow = lambda p, c: dict(prompt=str(p), completion=c)"
    result = pencil("train", written(tmp_path, text), "--output", tmp_path / "run")
    assert (result.exit_code, (tmp_path / "run").exists()) == (1, False)
    assert message in result.stderr


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.stem)
def test_an_example_is_short_learnable_and_read_as_its_tokenizer_reads_it(file):
    assert len(file.read_text().splitlines()) <= 40
    own = OwnTask.load(file)
    sample = list(islice(own.test_rows(own.sizes[-1]), 10))
    report = dry_run(sample, word_tokenizer(sample))
    assert (len(sample), report.conflicts, report.hidden_state) == (10, {}, {})
    for mode in "pencil", "cot", "answer":
        tokenizer = word_tokenizer(rows := [in_mode(row, mode) for row in sample])
        encode = own_training.OwnRows(replace(Recipe("task", 1), mode=mode), own, tokenizer).encode
        assert [encode(row) for row in rows] == [next(TraceEncoder(tokenizer)(row)) for row in rows]
