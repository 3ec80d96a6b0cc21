"""What a trained model's card says: its range, its command and its cost."""

from collections.abc import Iterable
from dataclasses import asdict, replace
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel

from ..hf.hub import describe_model
from ..tasks.setting import Setting
from .problems import draw
from .recipes import RECIPES, Recipe

MODES = {"pencil": "under PENCIL", "cot": "as a chain of thought", "answer": "reduced to its answer"}
# What `pencil train` has no option for.
FIXED = ("task", "style", "ramp", "largest", "varied", "window", "heads", "until_learned", "drill", "hints")


class Subject(NamedTuple):
    """What a card says of the task."""

    purpose: str
    range: str
    usage: str
    prompt: str


def subject_of(recipe: Recipe, setting: Setting) -> Subject:
    task = setting.problems
    size = max(recipe.min_size, min(recipe.max_size, task.paper_sizes.start))
    example = draw(task, Random(0), size, varied=size < task.paper_sizes.start, test=True)
    return Subject(
        f"solves `{task.name}` problems by writing the {setting.style} trace {MODES[setting.mode]}",
        f"up to {setting.max_size} {task.unit}, and {setting.wording.limits}",
        "`pencil eval` measures its accuracy, and `pencil solve --model` runs it on files",
        " ".join(setting.prompt(example)[1:]),
    )


def describe_run(model: PreTrainedModel, subject: Subject, history: list[dict[str, Any]]) -> None:
    cost = history[-1]
    if model.device.type != "cpu":
        name = torch.cuda.get_device_name(model.device) if model.device.type == "cuda" else model.device.type
        time = f"{cost['seconds'] / 60:.0f} minutes on {name}"
    else:
        time = f"{cost['cpu_seconds'] / 60:.0f} minutes of processor time"
    summary = (
        f"A `{model.config.model_type}` of {model.num_parameters():,} parameters that {subject.purpose}.\n\n"
        f"- Range: {subject.range}.\n"
        f"- Made by: {', then '.join(f'`{command}`' for command in dict.fromkeys(e['command'] for e in history))}\n"
        f"- Cost in all: {cost['step']:,} steps, {cost['tokens']:,} tokens, {time}.\n"
        f"- {subject.usage}."
    )
    describe_model(model, prompt=subject.prompt, summary=summary)


def command_for(recipe: Recipe, exclude: Iterable[Path] = ()) -> str:
    """The nearest named recipe, and the options that turn it into this one; or Python, if no options could."""

    def differences(name: str) -> dict[str, Any]:
        return {key: value for key, value in asdict(recipe).items() if value != getattr(RECIPES[name], key)}

    def distance(name: str) -> tuple[int, int]:
        changes = differences(name)
        return sum(key in FIXED or value is None for key, value in changes.items()), len(changes)

    name = min((name for name in RECIPES if RECIPES[name].task == recipe.task), key=distance)
    # A card is published, so it gives files by name and not by where they were.
    files = {key: Path(path).name for key in ("data", "start_from") if (path := getattr(recipe, key))}
    if distance(name)[0]:
        return f"pencil_hf.experiments.train.train({replace(recipe, **files)!r}, folder)"  # type: ignore[arg-type]
    options = {key: files.get(key, value) for key, value in differences(name).items()}
    if options.pop("min_size", None) or "max_size" in options:
        options.pop("max_size", None)
        options["sizes"] = f"{recipe.min_size}-{recipe.max_size}"
    return train_command(name, [*options.items(), *(("exclude", Path(file).name) for file in exclude)])


def train_command(name: str, options: Iterable[tuple[str, Any]]) -> str:
    return " ".join(["pencil train", name, *(f"--{key.replace('_', '-')} {value}" for key, value in options)])
