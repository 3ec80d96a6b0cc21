"""Finds the kinds of problem on which a model slips, so that training can dwell on them."""

from dataclasses import replace
from typing import Any

from transformers import Trainer

from .rows import FreshRows

WEAK_SPOTS_FILE = "weak_spots.json"


def find_weak_spots(trainer: Trainer, rows: FreshRows) -> dict[str, dict[str, Any]]:
    """For each kind, how the model's next tokens compare with the solver's on training problems, and its share.

    Half of the varied problems are shared out evenly, so that nothing is forgotten, and half by the loss.
    """
    recipe = replace(rows.recipe, steps=rows.recipe.search, rows=1, ramp=0, varied=1, seed=-1 - rows.recipe.seed)
    found = {}
    for kind in rows.setting.problems.kinds:
        metrics = trainer.predict(replace(rows, recipe=recipe, shares={kind: 1})).metrics
        found[kind] = {"loss": metrics["test_loss"], "wrong_tokens": metrics["test_wrong_tokens"]}
    total = sum(spot["loss"] for spot in found.values()) or 1
    return {kind: spot | {"share": (1 / len(found) + spot["loss"] / total) / 2} for kind, spot in found.items()}
