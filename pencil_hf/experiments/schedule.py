"""The learning rate of a run, and when the run ends."""

from math import ceil, sqrt
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState

from .recipes import Recipe
from .run_folder import saved_state

EVALUATIONS = 20  # in a run of a fixed length
INTERVAL = 200  # steps between evaluations in the others
# Wrong tokens in a trace at which to cool down, which removes most of the rest.
LEARNED = 0.1
# Below this loss the steps' own noise causes most errors, so the rate falls with the loss, down to a floor.
NOISY, FLOOR = 0.1, 0.1
# A plateau may end in a sudden drop, so a run has stalled only after this many steps, and half of it, without a gain.
PATIENCE, GAIN = 2000, 0.8


class Schedule(TrainerCallback):
    """Warms up, holds the rate, and cools down to zero, which brings most of the accuracy.

    A recipe that trains `until_learned` cools down as soon as it has learned or stalled. That follows from `Trainer`'s
    log alone, so a resumed run decides as an unbroken one.
    """

    def __init__(self, recipe: Recipe, trace_length: float, checkpoint: Path | None) -> None:
        self.recipe, self.trace_length = recipe, trace_length
        self.interval = INTERVAL if recipe.until_learned else max(1, recipe.steps // EVALUATIONS)
        self.warmup = min(50, recipe.steps // 10)
        self.cooldown = recipe.steps - recipe.steps // (4 if recipe.until_learned else 2)
        self.end, self.reason, self.scale = recipe.steps, "limit", 1.0
        if checkpoint:
            self._plan(saved_state(checkpoint)["log_history"])

    def factor(self, step: int) -> float:
        if step < self.warmup:
            return step / self.warmup
        cooled = max(0, step - self.cooldown) / max(1, self.end - self.cooldown)
        return self.scale * max(0.0, 1 - cooled)

    def on_evaluate(self, args: Any, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self._plan(state.log_history)
        control.should_training_stop |= state.global_step >= self.end

    def _plan(self, log: list[dict[str, Any]]) -> None:
        if not self.recipe.until_learned or self.reason != "limit":
            return
        best_loss, best_step = float("inf"), 0
        for entry in log:
            if "eval_loss" not in entry or (step := entry["step"]) >= self.cooldown:
                continue
            self.scale = max(FLOOR, min(1.0, sqrt(entry["eval_loss"] / NOISY)))
            if entry["eval_loss"] < GAIN * best_loss:
                best_loss, best_step = entry["eval_loss"], step
            learned = entry["eval_wrong_tokens"] * self.trace_length <= LEARNED
            if learned or step - best_step >= max(PATIENCE, step / 2):
                self.cooldown, self.reason = step, "learned" if learned else "stalled"
                self.end = min(self.end, step + INTERVAL * ceil(step / 4 / INTERVAL))
