"""Models, runs and data sets that 0.2.0 saved name no edition. They open, and mean what they meant."""

import json
from dataclasses import replace
from hashlib import sha256

import pytest
import torch

from pencil_hf import tokenize_traces
from pencil_hf.experiments.data import Examples, write_examples
from pencil_hf.experiments.history import read_history
from pencil_hf.experiments.recipes import RECIPES, Recipe
from pencil_hf.experiments.records import read_records, trace_of
from pencil_hf.experiments.rows import FreshRows, saved_material
from pencil_hf.experiments.train import train
from pencil_hf.solving import Solver
from pencil_hf.tasks.setting import Setting

PUZZLE = replace(RECIPES["puzzle"], steps=3, rows=1, layers=1, width=32, min_size=3, max_size=3)
OLD_EXAMPLES = Examples(Setting("puzzle", max_size=3, edition=1), range(3, 4), varied=0.5)


def without_editions(folder):
    """Takes out of a run what 0.2.0 did not write."""
    for file in folder.glob("checkpoint-*/recipe.json"):
        file.unlink()
    for file in [*folder.rglob("config.json"), folder / "recipe.json"]:
        fields = json.loads(file.read_text())
        del fields.get("pencil_task", fields)["edition"]
        fields.pop("search", None)
        file.write_text(json.dumps(fields, indent=2) + "\n")


@pytest.mark.parametrize(
    ("task", "style", "digest"),  # as 0.2.0 computes it
    [
        ("sat", "stepwise", "4ae64731227b"),
        ("sat", "paper", "53d1bffa5467"),
        ("qbf", "stepwise", "749d4ffa02e8"),
        ("qbf", "paper", "d74217b883e4"),
        ("puzzle", "stepwise", "06334a6caedf"),
        ("puzzle", "paper", "3c2ec004b52d"),
    ],
)
def test_words_traces_split_and_training_rows_are_unchanged(task, style, digest):
    setting = Setting(task, style, max_size=5, edition=1)
    tokenizer = setting.new_tokenizer()
    lines = [Examples(setting, range(3, 6), 0.7, test).line(i).decode() for test in (False, True) for i in range(3)]
    rows = FreshRows(Recipe(task, 2, style, max_size=5, edition=1), setting, tokenizer)
    parts = [sorted(tokenizer.get_vocab().items()), lines, [rows[index] for index in range(6)]]
    assert sha256(json.dumps(parts).encode()).hexdigest()[:12] == digest


def test_a_run_resumes_and_its_model_keeps_its_limits(tmp_path):
    def interrupt(entry):
        if entry["step"] == 2:
            raise KeyboardInterrupt

    whole = train(replace(PUZZLE, edition=1), tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        train(replace(PUZZLE, edition=1), tmp_path / "broken", on_evaluation=interrupt)
    without_editions(tmp_path / "broken")
    resumed = train(PUZZLE, tmp_path / "broken", resume=True)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)

    without_editions(tmp_path / "whole")
    setting = Solver.load(tmp_path / "whole").setting
    assert setting == OLD_EXAMPLES.setting
    for clues, cause in [([["after", "a", "b"]], "no words for .*'after'"), ([["next", "a", "b"]] * 41, "40 clues")]:
        with pytest.raises(ValueError, match=cause):
            setting.prompt(setting.problems.from_record({"categories": {"x": ["a", "b"]}, "clues": clues}))


def test_a_data_set_resumes_and_trains_a_model_of_its_edition(tmp_path):
    write_examples(OLD_EXAMPLES, 2, file := tmp_path / "old.jsonl")
    write_examples(replace(OLD_EXAMPLES, setting=Setting("puzzle", max_size=3)), 4, file, resume=True)
    assert file.read_bytes() == b"".join(OLD_EXAMPLES.lines(range(4)))
    assert Setting.from_config(train(replace(PUZZLE, steps=1, data=str(file)), tmp_path / "run").config).edition == 1

    with file.open("ab") as lines:
        lines.write(Examples(Setting("puzzle"), range(3, 4)).line(0))
    with pytest.raises(ValueError, match="line 5: this trace is of edition 2"):
        train(replace(PUZZLE, data=str(file)), tmp_path / "mixed")


def test_a_history_gives_the_command_that_makes_the_model_today(tmp_path):
    (tmp_path / "history.jsonl").write_text('{"command": "pencil train sat"}\n')
    assert read_history(tmp_path) == [{"command": "pencil train sat --edition 1", "edition": 1}]


def test_paper_style_puzzles_whose_context_recurs_still_train(tmp_path):
    setting = Setting("puzzle", "paper", edition=1)
    write_examples(Examples(setting, range(3, 5), varied=0.5), 4, file := tmp_path / "old.jsonl")
    with pytest.raises(ValueError, match="recurs"):
        tokenize_traces(list(read_records(file, trace_of)), setting.new_tokenizer())
    assert len(saved_material(replace(PUZZLE, data=str(file)), setting).train_rows) >= 3
