"""Puts this folder's code, as `custom_generate/`, wherever a model is saved or pushed.

This module is part of the copy, so a model that was loaded with it passes it on, also where pencil_hf is not installed.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from transformers.dynamic_module_utils import get_relative_import_files

from .internals import before_upload
from .settings import forget_length, token_ids

CODE_FOLDER = "custom_generate"
REQUIREMENTS = "transformers>=5.17\n"
LOADER = f"{CODE_FOLDER}/loader.PencilModel"
OWN_CLASS = "PencilArchitecture"  # Where `auto_map` keeps a model's own remote class.

# Called with a folder, and the Hub repository that it is bound for, if any.
Writer = Callable[[str | Path, str | None], None]


def write_with_model(model: Any, write: Writer) -> None:
    """Has `write` add its files to each folder that `model` is saved in or pushed from."""
    model.save_pretrained = partial(_save, model, write)
    before_upload(model, write)


def write_code(folder: str | Path, repo_id: str | None = None) -> None:
    """Copies the core to a saved model's folder, and points its configs there."""
    _copy_core(Path(folder))
    if Path(folder, "config.json").is_file():  # and not just an adapter
        point_to_code(Path(folder))


def point_to_code(folder: Path) -> None:
    """Makes a folder follow the rule when it is loaded with trust, and stop short when it is not."""
    with _editing(folder / "config.json") as config:
        classes = config.setdefault("auto_map", {})
        if classes.get("AutoModelForCausalLM", LOADER) != LOADER:
            classes[OWN_CLASS] = classes["AutoModelForCausalLM"]
        classes["AutoModelForCausalLM"] = LOADER
    with _editing(folder / "generation_config.json") as settings:
        forget_length(settings)
        # Whoever loads the folder without the rule is refused `pencil=True`, and stops at the first [RETURN].
        if settings.get("pencil", True):
            settings.pop("pencil", None)
            ends = [*token_ids(settings.get("eos_token_id")), config["pencil"]["return_token_id"]]
            settings["eos_token_id"] = list(dict.fromkeys(ends))


def _save(
    model: Any, write: Writer, /, save_directory: str | Path, is_main_process: bool = True, *args: Any, **kwargs: Any
) -> None:
    type(model).save_pretrained(model, save_directory, is_main_process, *args, **kwargs)
    folder = Path(save_directory)
    if is_main_process and folder.is_dir():
        write(folder, None)
        # Trainer pushes a checkpoint by copying its weights and configs to the folder above.
        if re.fullmatch(r"checkpoint-\d+", folder.name):
            _copy_core(folder.parent)


def _copy_core(folder: Path) -> None:
    entry = Path(__file__).with_name("loader.py")
    files = {module.name: module.read_bytes() for module in map(Path, [entry, *get_relative_import_files(entry)])}
    (folder / CODE_FOLDER).mkdir(exist_ok=True)
    for name, content in (files | {"requirements.txt": REQUIREMENTS.encode()}).items():
        path = folder / CODE_FOLDER / name
        # Trainer uploads in the background, and may be reading this very file.
        if not path.is_file() or path.read_bytes() != content:
            path.write_bytes(content)


@contextmanager
def _editing(path: Path) -> Iterator[dict[str, Any]]:
    content = json.loads(path.read_text(encoding="utf-8")) if path.is_file() else {}
    yield content
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")
