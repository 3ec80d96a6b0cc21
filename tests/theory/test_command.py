"""`pencil turing`."""

import json

import pytest
import typer
from typer.testing import CliRunner

from pencil_hf.cli.turing import turing


def invoke(*arguments):
    app = typer.Typer()
    app.command()(turing)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_json():
    result = invoke("1RB1LB_1LA1RZ", "--json")
    run = json.loads(result.stdout)
    assert (result.exit_code, run["halted"], run["steps"], run["nonblank"]) == (0, True, 6, 4)
    assert run["steps"] < run["generated_tokens"] <= 26
    assert 4 < run["peak_context"] <= 32


def test_a_file_with_a_tape(tmp_path):
    (tmp_path / "mark.tm").write_text("0 _ _ * halt\n0 * x r 0")
    result = invoke(tmp_path / "mark.tm", "--tape", "[b]")
    assert result.stdout.splitlines()[:2] == ["Halted in state halt.", "tape          xxx"]


def test_a_machine_that_does_not_halt_says_so():
    result = invoke("1RA1RA", "--max-steps", 20)
    assert result.exit_code == 1
    assert result.stdout.startswith("Not halted: stopped in state A at the budget of 20 steps.")


def test_saving_overwrites_nothing(tmp_path):
    invoke("1RZ---", "--save", tmp_path)
    assert (tmp_path / "model.safetensors").exists()
    with pytest.raises(ValueError, match="already exists"):
        invoke("1RZ---", "--save", tmp_path)


def test_errors_name_their_cause(tmp_path):
    with pytest.raises(ValueError, match="Line 1: .* the move must be L or R"):
        invoke("1XB1LB_1LA1RZ")
    with pytest.raises(FileNotFoundError):
        invoke(tmp_path / "missing.tm")
