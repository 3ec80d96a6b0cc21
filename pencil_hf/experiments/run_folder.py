"""A run's folder: what decides the run, and the checkpoints from which it resumes after any interruption."""

import json
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

from safetensors import SafetensorError, safe_open
from transformers import TrainerCallback, TrainerState

from ..tasks.setting import Setting
from .recipes import Recipe

RECIPE_FILE = "recipe.json"
DIGEST_FILE = "data.sha256"
UNFINISHED = ".partial"


def write_whole(path: Path, text: str) -> None:
    """An interruption leaves the old file or the new one, and never a part."""
    scratch = path.with_name(path.name + UNFINISHED)
    with scratch.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    scratch.replace(path)


def write_recipe(recipe: Recipe, folder: Path) -> None:
    write_whole(folder / RECIPE_FILE, _as_text(recipe))


class RecipeInCheckpoints(TrainerCallback):
    """Copies the recipe into each checkpoint, so that no single file can cost the run."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def on_save(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if state.is_world_process_zero:
            write_recipe(self.recipe, Path(args.output_dir, f"checkpoint-{state.global_step}"))


def resume_point(recipe: Recipe, folder: Path, resume: bool) -> tuple[Recipe, Path | None]:
    """The recipe, in the edition in which the run in `folder` began, and the run's last whole checkpoint."""
    if not folder.exists() or all(path.name == RECIPE_FILE + UNFINISHED for path in folder.iterdir()):
        return recipe, None
    if not resume:
        raise ValueError(f"{folder} is not empty; pass --resume to continue the run in it, or choose another folder")
    checkpoints = sorted(
        filter(_is_whole, folder.glob("checkpoint-*")), key=lambda path: saved_state(path)["global_step"]
    )
    checkpoint = checkpoints[-1] if checkpoints else None
    if fields := next(filter(None, (_read_json(place / RECIPE_FILE) for place in (folder, *checkpoints))), None):
        fields = {"search": 0, "edition": 1, "until_learned": False, "stretch": 1.0, **fields}
        recipe = replace(recipe, edition=fields["edition"])
        for name, value in asdict(recipe).items():
            if fields.get(name) != value:
                raise ValueError(
                    f"{folder} does not hold a run of this recipe: it has {name} {fields.get(name)}, not {value}. "
                    "To go on from a finished run with other settings, give it to --start-from"
                )
    else:
        recipe = replace(recipe, edition=_setting(checkpoint).get("edition", 1)) if checkpoint else recipe
        if not _agrees_with_remains(recipe, folder, checkpoint):
            raise ValueError(f"{folder} does not hold a run of this recipe, so it cannot be resumed")
    return recipe, checkpoint


def check_digest(digest: str, folder: Path) -> None:
    if (folder / DIGEST_FILE).exists() and not digest.startswith(_remains(folder / DIGEST_FILE)):
        raise ValueError(f"the run in {folder} began with other --exclude, --data or task files; resume with those")


def _agrees_with_remains(recipe: Recipe, folder: Path, checkpoint: Path | None) -> bool:
    """Whether this recipe fits what is left of a half-written recipe.json, and what the checkpoint tells."""
    if not (folder / RECIPE_FILE).exists():
        return False
    if not _as_text(recipe).startswith(_remains(folder / RECIPE_FILE).rstrip()):
        return False
    if checkpoint is None:
        return True
    state, saved = saved_state(checkpoint), _setting(checkpoint)
    same_setting = not saved or Setting(**{"edition": 1, **saved}) == recipe.setting
    same_steps = recipe.until_learned or state["max_steps"] == recipe.steps
    return same_setting and same_steps and state["train_batch_size"] == recipe.rows


def _is_whole(checkpoint: Path) -> bool:
    try:
        safe_open(checkpoint / "model.safetensors", "pt")
    except SafetensorError, OSError:
        return False
    archives = [checkpoint / "optimizer.pt", checkpoint / "scheduler.pt", *checkpoint.glob("rng_state*.pth")]
    return (
        "global_step" in saved_state(checkpoint)
        and bool(_read_json(checkpoint / "config.json"))
        and all(map(is_zipfile, archives))
    )


def saved_state(checkpoint: Path) -> dict[str, Any]:
    return _read_json(checkpoint / "trainer_state.json")


def _setting(checkpoint: Path) -> dict[str, Any]:
    return _read_json(checkpoint / "config.json").get("pencil_task", {})


def _read_json(path: Path) -> dict[str, Any]:
    """Empty for a file that is missing or was not written to its end."""
    try:
        fields = json.loads(path.read_bytes())
    except FileNotFoundError, ValueError:
        return {}
    return fields if isinstance(fields, dict) else {}


def _remains(path: Path) -> str:
    return path.read_text(errors="replace").rstrip("\0")  # a crash can leave a file its length, and zeros in it


def _as_text(recipe: Recipe) -> str:
    return json.dumps(asdict(recipe), indent=2) + "\n"
