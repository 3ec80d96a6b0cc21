"""`pencil train`: trains a small model by a named recipe."""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from ..experiments.recipes import RECIPES
from .options import AsJson, Device, Edition, hide_loading_bars, parse_sizes

Count = Annotated[int | None, typer.Option(min=1)]


def train(
    recipe: Annotated[str, typer.Argument(help=f"One of {', '.join(RECIPES)}. Options change its settings.")],
    output: Annotated[Path | None, typer.Option(help="A new folder. By default runs/RECIPE.")] = None,
    mode: Annotated[str | None, typer.Option(help="pencil, cot (nothing erased) or answer (no trace).")] = None,
    sizes: Annotated[str | None, typer.Option(help="A size or a range, such as 5 or 3-10.")] = None,
    steps: Count = None,
    rows: Annotated[int | None, typer.Option(min=1, help="Rows in a step, on each device.")] = None,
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
    if recipe not in RECIPES:
        raise ValueError(f"unknown recipe {recipe!r}; choose from {', '.join(RECIPES)}")
    if data and exclude:
        raise ValueError("--exclude applies to fresh problems, so it cannot be used with --data")
    changes: dict[str, Any] = {
        **{"mode": mode, "steps": steps, "rows": rows, "layers": layers, "width": width, "context": context},
        **{"learning_rate": learning_rate, "seed": seed, "start_from": start_from, "data": data},
        **{"search": search, "edition": edition},
    }
    if sizes:
        changes |= {"min_size": parse_sizes(sizes)[0], "max_size": parse_sizes(sizes)[-1]}
    chosen = replace(RECIPES[recipe], **{name: value for name, value in changes.items() if value is not None})
    folder = output or Path("runs", recipe)

    from ..experiments import train as training

    def report(entry: dict[str, Any]) -> None:
        text = "step {step:,}: loss {loss:.5f}, {wrong_tokens:.4%} of unseen tokens wrong, after {seconds:,} s"
        print(json.dumps(entry) if as_json else text.format(**entry), flush=True)

    hide_loading_bars()
    print(f"Training {chosen.steps:,} steps into {folder}", file=sys.stderr)
    model = training.train(
        chosen, folder, resume=resume, exclude=exclude or (), workers=workers, device=device, on_evaluation=report
    )
    if hasattr(model.config, "pencil_task"):
        print(f"Saved {folder}. Measure it with: pencil eval {folder}", file=sys.stderr)
    else:
        print(f"Saved {folder}. Its words are the file's own, so use it from Python or `pencil view`", file=sys.stderr)
