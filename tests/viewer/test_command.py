"""`pencil view`."""

import gzip
import html
import json
import re
from pathlib import Path

import pytest
import torch
from tiny_text import plain_model
from typer.testing import CliRunner

from pencil_hf import enable_pencil
from pencil_hf.cli import app
from pencil_hf.cli.view import _outcome
from pencil_hf.core.output import UNFINISHED
from pencil_hf.solving import Run, Solver
from pencil_hf.tasks import TASKS
from pencil_hf.tasks.setting import Setting
from pencil_hf.viewer.page import REFERENCE_TOKENS
from pencil_hf.viewer.questions import question

FORMULA = "p cnf 2 2\n1 2 0\n-1 0\n"


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.cnf").write_text(FORMULA)
    Path("a.jsonl").write_text('{"prompt": "6 x 7", "completion": "[CALL] sum[SEP] 42[RETURN]"}\n')


@pytest.fixture(scope="module")
def untrained(tmp_path_factory):
    setting, folder = Setting("sat"), tmp_path_factory.mktemp("model")
    tokenizer = setting.new_tokenizer()
    model = plain_model(tokenizer, "gpt2", dtype=torch.float32)
    enable_pencil(model, tokenizer)
    model.config.pencil_task = setting.to_config()
    model.save_pretrained(folder)
    return folder


def invoke(*arguments):
    return CliRunner().invoke(app, ["view", *map(str, arguments)], catch_exceptions=False)


def embedded(path):
    """The run in a page, and its words."""
    run = json.loads(re.search('id="run">(.*?)</script>', Path(path).read_text(encoding="utf-8"))[1])
    return run, [run["words"][token][0].strip(" ") for token in run["tokens"]]


def shown(path, name):
    return html.unescape(re.search(f'id="{name}">(.*?)<', Path(path).read_text(encoding="utf-8"), re.DOTALL)[1])


def test_an_untrained_model_departs_and_gives_no_answer(untrained):
    result = invoke("a.cnf", "--model", untrained, "--max-tokens", 9, "--json")
    assert json.loads(result.stdout) == {"file": "a.cnf", "output": "a.html"}
    solver = Solver.load(untrained)
    problem = solver.setting.problems.read(Path("a.cnf"))
    (own,) = solver.run([problem], budget=9, trace=True)
    run, words = embedded("a.html")
    assert words == solver.tokenizer.convert_ids_to_tokens(own.prompt_ids + own.trace)
    assert run["reference"]["agreed"] == 0
    assert [word.strip() for word in run["reference"]["instead"]] == solver.setting.completion(problem)[
        :REFERENCE_TOKENS
    ]
    assert shown("a.html", "answer") == "No answer"
    assert shown("a.html", "note").startswith(f"The model {UNFINISHED[own.stop_reason]}.")

    # The same problem as a record: the model runs on its prompt.
    prompt, completion = solver.setting.prompt(problem)[1:], solver.setting.completion(problem)
    Path("b.jsonl").write_text(json.dumps({"prompt": " ".join(prompt), "completion": " ".join(completion)}))
    invoke("b.jsonl", "--model", untrained, "--max-tokens", 9)
    assert embedded("b.html")[0] == run


def test_a_record_plays_as_written():
    assert invoke("a.jsonl").stdout == "Wrote a.html\n"
    run, words = embedded("a.html")
    assert " ".join(words) == "<|startoftext|> 6 x 7 [CALL] sum [SEP] 42 [RETURN] <|endoftext|>"
    assert (run["calls"], run["reference"]) == ([[4, 6, 8, 0]], None)


@pytest.mark.parametrize("task", ["sat", "qbf", "puzzle"])
def test_the_papers_records(corpus, task):
    path = corpus / "paper" / f"{task}_traces.jsonl"
    record = json.loads(path.read_text(encoding="utf-8").splitlines()[2])
    invoke(path, "--row", 2)
    run, words = embedded(f"{task}_traces-2.html")
    assert (len(words), len(run["calls"])) == (record["tokens"], record["reductions"])


def test_a_page_is_replaced_only_when_asked():
    Path("a.html").write_text("mine")
    assert "already exists" in invoke("a.jsonl").stderr
    assert Path("a.html").read_text() == "mine"
    assert invoke("a.jsonl", "--overwrite").exit_code == 0
    assert embedded("a.html")[1][1] == "6"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("missing.cnf", "No such file"),
        ("a.cnf --row 1", "one problem"),
        ("a.jsonl --row 1", "has no row 1"),
        ("a.jsonl --output a.jsonl --overwrite", "cannot write a page"),
        ("a.cnf --output missing/a.html", "cannot write a page"),
        ("a.cnf --max-tokens 2000001", "holds up to"),
        ("a.cnf --device abacus", "cannot use the device abacus"),
        ("a.jsonl --model MODEL --device abacus", "cannot use the device abacus"),
        ("cut.cnf", "cut.cnf: "),
        ("a.qdimacs --model MODEL", "the model is for sat"),
        ("a.jsonl --model MODEL", "not in its vocabulary"),
    ],
)
def test_errors_name_their_cause(untrained, arguments, cause):
    Path("cut.cnf").write_text(FORMULA[:-3])
    Path("a.qdimacs").write_text("p cnf 1 1\ne 1 0\n1 0\n")
    result = invoke(*[untrained if word == "MODEL" else word for word in arguments.split()])
    assert (result.exit_code, cause in result.stderr) == (1, True), result.stderr
    assert not list(Path().glob("*.html"))


def test_the_bundled_model_is_the_default():
    invoke("a.cnf")
    assert embedded("a.html")[0]["reference"]["agreed"] is None
    assert shown("a.html", "question") == "Is this formula of 2 variables and 2 clauses satisfiable?\n(x1 ∨ x2) ∧ (¬x1)"
    assert shown("a.html", "answer").startswith("satisfiable")
    assert "an exact check agrees" in shown("a.html", "note")


def test_a_puzzle_shows_its_clues_and_its_grid():
    categories = {"owner": ["Al", "Bo", "Cy"], "door": ["teal", "pink", "grey"]}
    clues = [["at", "Bo", 1], ["at", "Cy", 2], ["same", "Bo", "grey"], ["same", "Al", "teal"]]
    Path("p.json").write_text(json.dumps({"categories": categories, "clues": clues}))
    invoke("p.json")
    assert "#1 Bo is in house 1." in shown("p.html", "question")
    assert "owner: Al (red), Bo (green), Cy (blue)" in shown("p.html", "question")
    grid = {"owner": ["Bo", "Cy", "Al"], "door": ["grey", "pink", "teal"]}
    assert shown("p.html", "answer") == TASKS["puzzle"].describe(grid)


def test_a_question_holds_the_files_comments_and_names():
    content = "\ufeffc Who wins?\r\nc\r\np cnf 3 1\r\na 3 0\r\ne 1 0\r\n1 -3 0\r\n"
    (path := Path("a.qdimacs.gz")).write_bytes(gzip.compress(content.encode()))
    assert question(TASKS["qbf"].read(path), path).splitlines() == [
        "Is this quantified formula of 2 variables and 1 clause true?",
        "Who wins?",
        "∀x3 ∃x1 (x1 ∨ ¬x3)",
        "The model may see the variables renumbered from 1, in the order x3 x1.",
    ]


@pytest.mark.parametrize(
    ("answer", "assignment", "expected"),
    [
        (True, [-1, 2], "satisfiable\nx1=F x2=T"),
        (True, [1, 2], "Wrong:\nsatisfiable\nx1=T x2=T"),
        (False, None, "Wrong:\nunsatisfiable"),
    ],
)
def test_an_answer_is_shown_with_its_check(answer, assignment, expected):
    run = Run([], [], answer, stop_reason="end", generated_tokens=0, peak_context=0, assignment=assignment)
    text, note = _outcome(Setting("sat"), TASKS["sat"].parse(FORMULA), run)
    assert (text, "agrees" in note) == (expected, "Wrong" not in expected)


ASKED = {"role": "user", "content": "Is [CALL] a word?"}
EARLIER = {"role": "assistant", "content": "[CALL]gone[SEP]Yes.[RETURN]"}
THOUGHT = "[CALL]sum[SEP]42[RETURN]"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [ASKED, EARLIER, ASKED], "completion": THOUGHT + " So."},
        {"messages": [ASKED, EARLIER, ASKED, {"role": "assistant", "reasoning": THOUGHT, "content": " So."}, ASKED]},
    ],
)
def test_a_chat_plays_its_last_reply(row):
    Path("chat.jsonl").write_text(json.dumps(row))
    assert invoke("chat.jsonl").exit_code == 0
    run, words = embedded("chat.html")
    prompt, trace = words[: run["promptLength"]], words[run["promptLength"] :]
    assert " ".join(trace[:-1]).split() == ["[CALL]", "sum", "[SEP]", "42", "[RETURN]", "So."]
    assert "Yes." in prompt
    assert not {"gone", "[CALL]"} & set(prompt)


def test_a_chat_without_a_reply_is_refused():
    Path("chat.jsonl").write_text(json.dumps({"messages": [ASKED]}))
    assert "no message from the assistant" in invoke("chat.jsonl").stderr


@pytest.mark.parametrize(
    ("message", "cause"),
    [({**ASKED, "role": "User"}, "the role 'User'"), ({**ASKED, "content": "\ud83d"}, "surrogates")],
)
def test_a_bad_chat_is_refused_with_its_place(message, cause):
    Path("chat.jsonl").write_text(json.dumps({"messages": [message, EARLIER]}))
    assert re.match(f"error: chat.jsonl, row 0: .*{cause}", invoke("chat.jsonl").stderr)


def test_a_tool_call_may_quote_a_marker():
    call = {"function": {"name": "find", "arguments": {"text": "[CALL]"}}}
    Path("chat.jsonl").write_text(json.dumps({"messages": [ASKED, {"role": "assistant", "tool_calls": [call]}]}))
    assert invoke("chat.jsonl").exit_code == 0
    assert shown("chat.html", "answer").replace("\u2060", "") == "Called find with {'text': '[CALL]'}"
