from dataclasses import replace
from random import Random

import pytest

from pencil_hf.experiments.recipes import RECIPES
from pencil_hf.experiments.train import train

QBF = RECIPES["qbf-paper-trace"]
SETTING = QBF.setting


def hints_by_rereading(words):
    for place, word in enumerate(words):
        before = words[:place]
        if before.count("(") > before.count(")") and word not in ("¬", ")"):
            leaf = " ".join(words[: place + 1]).rpartition("evaluate")[2]
            literals = [literal.split() for literal in leaf.rpartition("(")[2].split("∨") if literal.split()]
            truths = [f" {literal[-1]} = {len(literal) == 1} " in leaf for literal in literals]
            yield place, any(truths) if word == "∨" else truths[-1]


@pytest.mark.parametrize("seed", range(6))
def test_hints_are_the_truth_of_each_literal_and_of_the_clause_so_far(seed):
    rng = Random(seed)
    words = SETTING.completion(SETTING.problems.paper_problem(rng, 3 + seed))[:1500]
    expected = dict(hints_by_rereading(words))
    assert dict(SETTING.wording.hints(words)) == expected and set(expected.values()) == {False, True}

    # One row ends and the next begins at any place. Unsupervised words are blank.
    for end, start in (rng.sample(range(len(words)), 2) for _ in range(20)):
        batch = [*words[:end], "", *words[start:]]
        for place, truth in SETTING.wording.hints(batch):
            assert truth == expected[place if place < end else place - end - 1 + start]


@pytest.mark.parametrize(("mode", "has_hints"), [("pencil", True), ("answer", False)])
def test_hints_add_to_the_usual_loss(tmp_path, mode, has_hints):
    recipe, losses = replace(QBF, steps=1, layers=1, width=32, max_size=3, mode=mode, learning_rate=0), []
    for hints in (False, True):
        train(replace(recipe, hints=hints), tmp_path / str(hints), on_evaluation=lambda e: losses.append(e["loss"]))
    plain, hinted = losses
    assert hinted > plain + 0.03 if has_hints else hinted == pytest.approx(plain)


def test_a_style_without_hints_refuses_them():
    with pytest.raises(ValueError, match="the stepwise style of qbf has no hints"):
        replace(RECIPES["qbf"], hints=True)
