"""`pencil train`: trains a small model on a user's task, or by a named recipe."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from ..experiments.recipes import RECIPES, Recipe
from ..tasks.task_file import is_task_file
from .options import AsJson, Device, Edition, hide_loading_bars, parse_sizes, printable
lazy from ..experiments import train as training
lazy from ..experiments.history import read_history
lazy from ..experiments.own_training import train_task

Count = Annotated[int | None, typer.Option(min=1)]
ENDINGS = {
    "learned": "The task is learned.",
    "stalled": "Learning has stalled, and the slips will show on what.",
    "limit": "Training reached its limit of steps.",
}


def train(
    recipe: Annotated[
        str, typer.Argument(help=f"A .py file that defines example(rng, size), or one of {', '.join(RECIPES)}.")
    ],
    output: Annotated[Path | None, typer.Option(help="A new folder. By default runs/RECIPE.")] = None,
    mode: Annotated[str | None, typer.Option(help="pencil, cot (nothing erased) or answer (no trace).")] = None,
    sizes: Annotated[str | None, typer.Option(help="A size or a range, such as 5 or 3-10.")] = None,
    steps: Count = None,
    rows: Annotated[int | None, typer.Option(min=1, help="Rows in a step, on each device.")] = None,
    architecture: Annotated[str | None, typer.Option(help="neox, gpt2 or rotary.")] = None,
    stretch: Annotated[float | None, typer.Option(min=1, help="How far steps stretch rotary positions.")] = None,
    layers: Count = None,
    width: Count = None,
    context: Count = None,
    learning_rate: Annotated[float | None, typer.Option(min=0)] = None,
    seed: Annotated[int | None, typer.Option(min=0)] = None,
    start_from: Annotated[str | None, typer.Option(help="A model to continue from.")] = None,
    search: Annotated[
        int | None, typer.Option(min=0, help="Rows of each kind on which to look for weak spots.")
    ] = None,
    data: Annotated[str | None, typer.Option(help="Train on this file of traces, not on fresh problems.")] = None,
    exclude: Annotated[list[Path] | None, typer.Option(help="A file of test problems to keep out.")] = None,
    workers: Annotated[int | None, typer.Option(min=0, help="Processes that make data. None on a CPU.")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue an interrupted run, exactly.")] = False,
    edition: Edition = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Train a small model on endless fresh problems, evaluating as it goes."""
    is_own = is_task_file(recipe)
    if not is_own and recipe not in RECIPES:
        raise ValueError(f"unknown recipe {recipe!r}; give a task's .py file, or choose from {', '.join(RECIPES)}")
    if data and exclude:
        raise ValueError("--exclude applies to fresh problems, so it cannot be used with --data")
    if is_own and (data or exclude or search or edition):
        raise ValueError("--data, --exclude, --search and --edition are for the built-in tasks")
    given: dict[str, Any] = {
        **{"mode": mode, "steps": steps, "rows": rows, "layers": layers, "width": width, "context": context},
        **{"learning_rate": learning_rate, "seed": seed, "start_from": start_from, "architecture": architecture},
        "stretch": stretch,
        **({} if is_own else {"data": data, "search": search, "edition": edition}),
    }
    changes = {name: value for name, value in given.items() if value is not None}
    chosen_sizes = parse_sizes(sizes) if sizes else None
    folder = output or Path("runs", Path(recipe).stem + (f"-{mode}" if is_own and mode not in (None, "pencil") else ""))

    def report(entry: dict[str, Any]) -> None:
        text = "step {step:,}: loss {loss:.5f}, {wrong_tokens:.4%} of unseen tokens wrong, after {seconds:,} s"
        print(json.dumps(entry) if as_json else text.format(**entry), flush=True)

    running: dict[str, Any] = {"resume": resume, "workers": workers, "device": device, "on_evaluation": report}
    if is_own:
        _train_own(recipe, folder, sizes=chosen_sizes, **changes, **running)
    else:
        changes |= {"min_size": chosen_sizes[0], "max_size": chosen_sizes[-1]} if chosen_sizes else {}
        _train_built_in(replace(RECIPES[recipe], **changes), folder, exclude=exclude or (), **running)


def _train_built_in(recipe: Recipe, folder: Path, **options: Any) -> None:
    hide_loading_bars()
    _tell(f"Training {recipe.steps:,} steps into {folder}")
    if hasattr(training.train(recipe, folder, **options).config, "pencil_task"):
        _tell(f"Saved {folder}. Measure it with: pencil eval {folder}")
    else:
        _tell(f"Saved {folder}. Its words are the file's own, so use it from Python or `pencil view`")


def _train_own(task: str, folder: Path, **options: Any) -> None:
    Path(task).stat()  # a missing file is reported before anything loads

    def tell_plan(recipe: Recipe, survey: Any) -> None:
        _tell(
            f"{survey}\nTraining sizes {recipe.min_size} to {recipe.max_size} into {folder}: at most {recipe.steps:,} "
            f"steps, each of {recipe.rows} rows of up to {recipe.window:,} tokens."
        )

    hide_loading_bars()
    train_task(task, folder, on_plan=tell_plan, **options)
    _tell(f"{ENDINGS[read_history(folder)[-1]['stopped']]} Measure it with: pencil eval {folder} --task {task}")


def _tell(text: str) -> None:
    print(printable(text), file=sys.stderr)
