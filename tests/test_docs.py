"""Runs the code of the README and the manual."""

import copy
import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import peft
import pytest
import transformers
import trl
from tiny_text import enabled, fib_rows
from typer.testing import CliRunner

import pencil_hf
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


def assumed_names(folder):
    """What the manual's fragments take for granted, around a tiny model whose Hub is the current folder."""
    model, tokenizer = enabled(context=1024)
    model.float().generation_config.max_new_tokens = 20
    model.push_to_hub = lambda repo: model.save_pretrained(folder / repo)
    dataset = fib_rows([2, 3])
    settings = {"max_steps": 1, "per_device_train_batch_size": 1, "use_cpu": True, "save_strategy": "no"}
    hf_names = ("Trainer", "AutoModelForCausalLM", "pipeline")
    return {
        **{name: getattr(transformers, name) for name in hf_names},
        **{name: getattr(peft, name) for name in ("LoraConfig", "get_peft_model", "PeftModel")},
        **{"SFTTrainer": trl.SFTTrainer, "SFTConfig": partial(trl.SFTConfig, **settings, bf16=False)},
        **{"pencil": pencil_hf, "enable_pencil": pencil_hf.enable_pencil, "model": model, "tokenizer": tokenizer},
        **{"dataset": dataset, "row": dataset[0], "data": pencil_hf.tokenize_traces(dataset, tokenizer)},
        **{"prompt": "fib 2 is", "inputs": tokenizer("fib 2 is", return_tensors="pt"), "accuracy": 0.5},
        **{"summary": "Adds up.", "results": {}, "folder": folder, "base": copy.deepcopy(model)},
        "args": transformers.TrainingArguments(folder / "out", **settings),
        "collator": pencil_hf.PencilCollator(tokenizer, model=model),
    }


@pytest.mark.parametrize("page", [p for p in PAGES if p.stem != "theory" and blocks(p, "python")], ids=lambda p: p.name)
def test_python_blocks(page, checkout, capsys):
    for block in blocks(page, "python"):
        names = assumed_names(checkout)
        exec(block, names)
        if isinstance(names["model"], peft.PeftModel):
            names["model"].save_pretrained("my-adapter")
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
