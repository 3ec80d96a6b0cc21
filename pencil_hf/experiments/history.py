"""A run's history: at each evaluation, what it has cost and how far it has come."""

import json
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import EvalPrediction, TrainerCallback, TrainerState

from ..training.packing import UNSUPERVISED

HISTORY_FILE = "history.jsonl"
COSTS = ("step", "tokens", "seconds", "cpu_seconds")


def read_history(folder: str | Path) -> list[dict[str, Any]]:
    """A model's history; empty if it has none."""
    path = Path(folder, HISTORY_FILE)
    return [_with_edition(json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []


def _with_edition(entry: dict[str, Any]) -> dict[str, Any]:
    """An entry that names no edition is of the first, and today its command has to say so."""
    if "edition" in entry:
        return entry
    command = entry["command"]
    command = (
        command + " --edition 1"
        if command.startswith("pencil train")
        else command.replace("), folder)", ", edition=1), folder)")
    )
    return entry | {"command": command, "edition": 1}


def continued(
    earlier: list[dict[str, Any]], entries: list[dict[str, Any]], command: str, edition: int
) -> list[dict[str, Any]]:
    """The history of a model that started from another, whose costs are its costs too."""
    spent = earlier[-1] if earlier else dict.fromkeys(COSTS, 0)
    return earlier + [
        entry | {key: entry[key] + spent[key] for key in COSTS} | {"command": command, "edition": edition}
        for entry in entries
    ]


def wrong_tokens(result: EvalPrediction) -> dict[str, float]:
    """The share of the solver's tokens that the model, shown the ones before, would not have chosen."""
    guesses, targets = result.predictions[:, :-1], result.label_ids[:, 1:]
    return {"wrong_tokens": float((guesses != targets)[targets != UNSUPERVISED].mean())}


class History(TrainerCallback):
    """Adds the time spent to `Trainer`'s log, which checkpoints keep, so that it adds up over resumptions."""

    def __init__(self, on_evaluation: Callable[[dict[str, Any]], None]) -> None:
        self.on_evaluation = on_evaluation

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        last = state.log_history[-1] if state.log_history else {}
        self.started = time.monotonic() - last.get("seconds", 0)
        self.cpu_started = time.process_time() - last.get("cpu_seconds", 0)

    def on_log(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        state.log_history[-1] |= {
            "seconds": time.monotonic() - self.started,
            "cpu_seconds": time.process_time() - self.cpu_started,
        }
        if not math.isfinite(state.log_history[-1].get("eval_loss", 0)):
            raise ValueError(f"training diverged by step {state.global_step:,}; lower the learning rate")
        if "eval_loss" in state.log_history[-1] and state.is_world_process_zero:
            self.on_evaluation(self.entries(state)[-1])

    @staticmethod
    def entries(state: TrainerState) -> list[dict[str, Any]]:
        return [
            {
                "step": entry["step"],
                "tokens": entry["num_input_tokens_seen"],
                "seconds": round(entry["seconds"]),
                "cpu_seconds": round(entry["cpu_seconds"]),
                "loss": entry["eval_loss"],
                "wrong_tokens": entry["eval_wrong_tokens"],
            }
            for entry in state.log_history
            if "eval_loss" in entry
        ]
