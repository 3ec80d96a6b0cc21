import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import TrainingArguments

from pencil_hf import small_gpt2
from pencil_hf.experiments.card import command_for
from pencil_hf.experiments.data import Examples, write_examples
from pencil_hf.experiments.recipes import RECIPES
from pencil_hf.experiments.rows import FreshRows, saved_material
from pencil_hf.experiments.train import train
from pencil_hf.experiments.warm_start import start_from
from pencil_hf.solving import Solver
from pencil_hf.tasks.setting import Setting

TINY = {"steps": 4, "rows": 2, "layers": 1, "width": 32, "min_size": 3, "max_size": 3, "start_from": None}
SAT = replace(RECIPES["sat"], **TINY)


def interrupt_at(step):
    def on_evaluation(entry):
        if entry["step"] == step:
            raise KeyboardInterrupt

    return on_evaluation


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    """A run that stopped after two of its four steps, and the weights of an unbroken one."""
    with pytest.raises(KeyboardInterrupt):
        train(SAT, folder := tmp_path_factory.mktemp("broken"), on_evaluation=interrupt_at(3))
    return folder, train(SAT, tmp_path_factory.mktemp("whole")).state_dict()


def test_an_interrupted_run_resumes_to_the_same_weights(tmp_path):
    whole = train(SAT, tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        train(SAT, tmp_path / "broken", on_evaluation=interrupt_at(3))
    with pytest.raises(ValueError, match="--resume"):
        train(SAT, tmp_path / "broken")
    with pytest.raises(ValueError, match="not hold a run of this recipe"):
        train(replace(SAT, seed=1), tmp_path / "broken", resume=True)
    (tests := tmp_path / "tests.jsonl").write_text(json.dumps({"clauses": [[1]]}) + "\n")
    with pytest.raises(ValueError, match="other --exclude"):
        train(SAT, tmp_path / "broken", resume=True, exclude=[tests])
    steps = []
    resumed = train(SAT, tmp_path / "broken", resume=True, on_evaluation=lambda entry: steps.append(entry["step"]))
    assert steps == [3, 4]
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), atol=0, rtol=0)
    again = train(SAT, tmp_path / "broken", resume=True)
    torch.testing.assert_close(again.state_dict(), whole.state_dict(), atol=0, rtol=0)

    history = [json.loads(line) for line in (tmp_path / "broken" / "history.jsonl").read_text().splitlines()]
    assert [entry["step"] for entry in history] == [1, 2, 3, 4]
    assert history[-1]["loss"] < history[0]["loss"]
    assert command_for(SAT) in (tmp_path / "whole" / "README.md").read_text()
    assert Solver.load(tmp_path / "whole").setting.max_size == 3


@pytest.mark.parametrize(
    ("pattern", "steps"),
    [
        ("checkpoint-2/trainer_state.json", [2, 3, 4]),
        ("checkpoint-2/model.safetensors", [2, 3, 4]),
        ("checkpoint-2/optimizer.pt", [2, 3, 4]),
        ("recipe.json", [3, 4]),
        ("**/recipe.json", [3, 4]),
        ("data.sha256", [3, 4]),
    ],
)
def test_a_half_written_file_does_not_cost_the_run(pattern, steps, interrupted, tmp_path):
    broken, weights = interrupted
    shutil.copytree(broken, folder := tmp_path / "run")
    for file in folder.glob(pattern):
        os.truncate(file, 20)
    with pytest.raises(ValueError, match="not hold a run of this recipe"):
        train(replace(SAT, steps=5), folder, resume=True)
    seen = []
    resumed = train(SAT, folder, resume=True, on_evaluation=lambda entry: seen.append(entry["step"]))
    assert seen == steps
    torch.testing.assert_close(resumed.state_dict(), weights, atol=0, rtol=0)


def test_several_gpus_without_a_launcher_do_not_multiply_the_batch(interrupted, tmp_path, monkeypatch):
    # What `TrainingArguments` finds on a machine with four.
    monkeypatch.setattr(TrainingArguments, "n_gpu", property(lambda self: 4))
    torch.testing.assert_close(train(SAT, tmp_path).state_dict(), interrupted[1], atol=0, rtol=0)


def test_weights_are_carried_over_by_word(tmp_path):
    old, new = (Setting("puzzle", edition=edition).new_tokenizer() for edition in (1, 2))
    earlier, model = small_gpt2(old, layers=1, width=32, context=64), small_gpt2(new, layers=1, width=32, context=128)
    earlier.save_pretrained(tmp_path)
    old.save_pretrained(tmp_path)
    start_from(model, new, str(tmp_path))
    words = "two houses , colour : #1 red is in house 2 . #2 end [CALL] red {1,2}"
    before, after = (m.eval()(**t(words, return_tensors="pt")).logits for m, t in ((earlier, old), (model, new)))
    torch.testing.assert_close(
        after[..., new.convert_tokens_to_ids(old.convert_ids_to_tokens(range(len(old))))], before
    )
    with pytest.raises(ValueError, match="layers or width differ"):
        start_from(small_gpt2(new, layers=2, width=32), new, str(tmp_path))


def test_the_kinds_that_slip_come_up_more(tmp_path):
    train(replace(SAT, steps=1), tmp_path / "first")
    train(replace(SAT, steps=1, start_from=str(tmp_path / "first"), search=1), tmp_path / "second")
    spots = json.loads((tmp_path / "second" / "weak_spots.json").read_text())
    assert spots.keys() == SAT.setting.problems.kinds.keys()
    assert sorted(spots, key=lambda kind: spots[kind]["loss"]) == sorted(spots, key=lambda kind: spots[kind]["share"])
    assert sum(spot["share"] for spot in spots.values()) == pytest.approx(1)
    tokenizer = SAT.setting.new_tokenizer()
    first, same, other = (
        FreshRows(replace(SAT, varied=1), SAT.setting, tokenizer, shares=shares)[0]
        for shares in ({"wide": 0, "parity": 1}, {"parity": 1}, {"wide": 1, "parity": 0})
    )
    assert first == same != other


@pytest.mark.parametrize("name", [name for name, recipe in RECIPES.items() if recipe.drill])
def test_a_drill_gives_other_rows_than_the_usual_kinds(name):
    drilled = replace(RECIPES[name], min_size=4, max_size=4, varied=1)
    tokenizer = drilled.setting.new_tokenizer()
    rows, usual = (FreshRows(recipe, recipe.setting, tokenizer) for recipe in (drilled, replace(drilled, drill=None)))
    assert sum(rows[index] != usual[index] for index in range(20)) > 15


def test_a_drill_is_dense_in_wide_false_clauses():
    def wide_false_clauses(**changes):
        recipe = replace(RECIPES["qbf-paper-trace"], min_size=4, ramp=0, **changes)
        rows = FreshRows(recipe, recipe.setting, tokenizer := recipe.setting.new_tokenizer())
        text = " ".join(tokenizer.decode(rows[index]["input_ids"]) for index in range(60))
        return len(re.findall(r"∨[^()]*∨[^()]*\) False", text))

    assert wide_false_clauses(varied=1) > 3 * wide_false_clauses(varied=0) > 0


def test_the_papers_architecture_trains_on_a_file_in_other_words(tmp_path):
    lines = [{"text": f"q{n} <|endofprompt|> [CALL] think[SEP] a{n}[RETURN]"} for n in range(6)]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, lines)))
    recipe = replace(RECIPES["paper-sat"], **{**TINY, "width": 48, "steps": 1}, data=str(tmp_path / "data.jsonl"))
    assert train(recipe, tmp_path / "run").config.model_type == "gpt_neox"
    with pytest.raises(ValueError, match="names no built-in task"):
        Solver.load(tmp_path / "run")


def test_a_card_gives_the_options_that_differ_from_the_nearest_recipe():
    assert command_for(RECIPES["qbf"]) == "pencil train qbf"
    assert "train(Recipe(task='sat', steps=10000," in command_for(replace(RECIPES["sat"], ramp=0.9))
    changed = replace(RECIPES["sat"], max_size=6, steps=7, data="/home/me/private/data.jsonl")
    assert command_for(changed) == "pencil train sat --steps 7 --data data.jsonl --sizes 1-6"
    assert command_for(RECIPES["sat"], [Path("/home/me/test.jsonl")]) == "pencil train sat --exclude test.jsonl"


def test_a_card_gives_no_option_that_the_command_lacks():
    polish = RECIPES["sat-polish"]
    shared = {key: getattr(polish, key) for key in ("steps", "learning_rate", "start_from", "seed")}
    assert command_for(replace(RECIPES["sat"], **shared)).startswith("pencil train sat --steps")


@pytest.mark.parametrize(
    ("written", "test", "cause"),
    [
        (Setting("sat", mode="cot"), False, "needs --mode cot, not pencil"),
        (Setting("sat", mode="answer"), False, "needs --mode answer, not pencil"),
        (Setting("qbf"), False, "line 1: it has quantifiers"),
        (Setting("sat", "paper"), False, "line 1: the recipe is for sat in the stepwise style"),
        (Setting("sat"), True, "line 1: a test problem"),
    ],
)
def test_a_file_that_the_recipe_would_mislabel_or_must_not_see_is_refused(written, test, cause, tmp_path):
    write_examples(Examples(written, range(3, 4), test=test), 4, file := tmp_path / "data.jsonl")
    recipe = replace(SAT, data=str(file))
    with pytest.raises(ValueError, match=cause):
        train(recipe, tmp_path / "run")
    assert test or saved_material(recipe, written).config


def test_only_the_held_out_prompt_is_held_out(tmp_path):
    lines = [{"prompt": prompt, "completion": " [CALL] [SEP] b [RETURN]"} for prompt in ("a", "a a", "a", "a a a")]
    (file := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, lines)))
    material = saved_material(replace(SAT, data=str(file)), Setting("sat"))
    prompts = [[row["labels"].count(-100) - 1 for row in rows] for rows in (material.train_rows, material.test_rows)]
    assert prompts == [[2, 3], [1, 1]]


def test_a_run_that_diverges_is_not_saved_as_a_model(tmp_path):
    with pytest.raises(ValueError, match="diverged"):
        train(replace(SAT, steps=2, learning_rate=1e30), tmp_path)
    assert not (tmp_path / "config.json").exists()
