"""The tables of docs/own-task.md and docs/learnable.md: `python -m benchmarks.own_tasks [NAME...]`.

Each line trains a model with the defaults of `pencil train TASK.py`, and evaluates it at its largest size and at 1.5
times that. A control or an ablation may take as many steps as its task did. Measurements are kept as in `results.py`.
"""

import sys
from math import ceil
from pathlib import Path
from unittest.mock import patch

import torch

from pencil_hf import evaluate_task, small_gpt2, train_task
from pencil_hf.experiments.history import COSTS, read_history
from pencil_hf.experiments.train import ARCHITECTURES
from pencil_hf.tasks.own import OwnTask

from .results import RUNS, kept

EXAMPLES, OTHERS = Path(__file__).parents[1] / "examples" / "tasks", Path(__file__).parent / "tasks"
TASKS = {file.stem: file for file in sorted(EXAMPLES.glob("*.py"))}
UNTUNED = {name: OTHERS / f"{name}.py" for name in ("quicksort", "subset_sum")}
# The task whose steps it takes, its file, and what differs.
VARIANTS = {
    **{f"{name}-cot": (name, file, {"mode": "cot"}) for name, file in TASKS.items()},
    "expressions-unstretched": ("expressions", TASKS["expressions"], {"stretch": 1.0}),
    "expressions-gpt2": ("expressions", TASKS["expressions"], {"architecture": "gpt2"}),
    "expressions-gpt2-offsets": ("expressions", TASKS["expressions"], {"architecture": "gpt2"}),
    "multiplication-gpt2-offsets": ("multiplication", TASKS["multiplication"], {"architecture": "gpt2"}),
    "expressions-before": ("expressions", OTHERS / "plain_brackets.py", {}),
    "multiplication-before": ("multiplication", OTHERS / "plain_digits.py", {}),
    "reachability-before": ("reachability", OTHERS / "shared_set.py", {}),
}
PROBLEMS = 200


def offset_gpt2(tokenizer, **shape):
    """In training, each step's positions start at a random one."""

    def shift(table, positions):
        return positions[0] + torch.randint(256, ()) * table.training

    model = small_gpt2(tokenizer, **shape)
    model.transformer.wpe.register_forward_pre_hook(shift)
    return model


def measure(name: str) -> dict:
    task, file, settings = VARIANTS.get(name) or (name, (TASKS | UNTUNED)[name], {})
    if task != name:
        settings = {**settings, "steps": result(task)["step"]}
    folder, largest = RUNS / name, OwnTask.load(file).sizes[-1]
    if not read_history(folder):
        with patch.dict(ARCHITECTURES, {"gpt2": offset_gpt2} if name.endswith("offsets") else {}):
            train_task(file, folder, resume=True, on_evaluation=lambda entry: print(entry, file=sys.stderr), **settings)
    last = read_history(folder)[-1]
    scores = [
        evaluate_task(folder, file, sizes=size, count=PROBLEMS)["by_size"] for size in (largest, ceil(1.5 * largest))
    ]
    return {key: last[key] for key in (*COSTS, "stopped")} | {"scores": scores[0] | scores[1]}


def result(name: str) -> dict:
    return kept(f"own-{name}", lambda: measure(name))


if __name__ == "__main__":
    for name in sys.argv[1:] or [*TASKS, *VARIANTS, *UNTUNED]:
        line = result(name)
        cells = [
            f"size {size}: {cell['accuracy']:.1%} of {cell['problems']}, context {cell['peak_context']:,}"
            for size, cell in line["scores"].items()
        ]
        cost = f"{line['stopped']}, {line['step']:,} steps, {line['cpu_seconds'] / 60:.1f} min"
        print("|", " | ".join([name, cost, *cells]), "|", flush=True)
