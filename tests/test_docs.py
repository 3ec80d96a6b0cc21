"""Runs the code of the README and the manual."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from pencil_hf.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Options that make a documented command small.
SMALL = {"train": ["--steps", "1"], "data": ["--count", "8"], "eval": ["--count", "2"]}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("page", [p for p in PAGES if p.stem != "theory" and blocks(p, "python")], ids=lambda p: p.name)
def test_python_blocks_run_as_pasted_in_order(page, checkout, capsys):
    names = {}
    for block in blocks(page, "python"):
        exec(block, names)
        printed = capsys.readouterr().out
        for promised in re.findall(r"^print\(.*\)  # (True|False)$", block, re.MULTILINE):
            assert printed.strip() == promised


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_links(page, checkout):
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target
    commands = [line for block in blocks(page, "bash") for line in block.splitlines() if line.startswith("pencil ")]
    for command in commands:
        _, name, *arguments = shlex.split(command, comments=True)
        result = CliRunner().invoke(app, [name, *arguments, *SMALL.get(name, [])])
        assert result.exit_code == 0, f"{command}: {result.output}"
