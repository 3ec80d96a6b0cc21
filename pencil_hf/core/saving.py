"""Puts this folder's code, as `custom_generate/`, wherever a model is saved or pushed.

transformers has no hook for that, so the hooks here sit on the one model or trainer concerned. They are part of the
copy, so a model that was loaded with it passes it on, also where pencil_hf is not installed.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from transformers.dynamic_module_utils import get_relative_import_files

CODE_FOLDER = "custom_generate"
REQUIREMENTS = "transformers>=5.17\n"
ENTRY_FOOTER = "\n\nfrom .saving import watch_loading  # noqa: E402\n\nwatch_loading(__name__)\n"

# Called with a folder, and the Hub repository that it is bound for, if any.
Writer = Callable[[Path, str | None], None]


def write_code(folder: Path, repo_id: str | None = None) -> None:
    """Copies `generate.py`, and every module that it imports, to `folder/custom_generate/`."""
    entry = Path(__file__).with_name("generate.py")
    modules = {Path(__file__), entry, *map(Path, get_relative_import_files(entry))}
    files = {module.name: module.read_text(encoding="utf-8") for module in modules}
    files[entry.name] = files[entry.name].removesuffix(ENTRY_FOOTER) + ENTRY_FOOTER
    files["requirements.txt"] = REQUIREMENTS
    (folder / CODE_FOLDER).mkdir(exist_ok=True)
    for name, text in files.items():
        path = folder / CODE_FOLDER / name
        # Trainer uploads in the background, and may be reading this very file.
        if not path.is_file() or path.read_bytes() != text.encode():
            path.write_bytes(text.encode())


def write_with_model(model: Any, write: Writer) -> None:
    """Has `write` add its files to each folder that `model` is saved in or pushed from."""
    # A partial follows the model through deepcopy and pickle. A bound method would not.
    model.save_pretrained = partial(_save, model, write)
    model._upload_modified_files = partial(_upload, model, write)


def _save(
    model: Any, write: Writer, /, save_directory: str | Path, is_main_process: bool = True, *args: Any, **kwargs: Any
) -> None:
    type(model).save_pretrained(model, save_directory, is_main_process, *args, **kwargs)
    if not is_main_process or not Path(save_directory).is_dir():
        return
    trainer = _running("save_model")
    repo_id = getattr(trainer, "hub_model_id", None)
    write(Path(save_directory), repo_id)
    if repo_id:
        # Trainer pushes `output_dir`, to which it copies only a checkpoint's weights, and where it replaces the card.
        write(Path(trainer.args.output_dir), repo_id)
        trainer.create_model_card = partial(_create_model_card, trainer, write)


def _create_model_card(trainer: Any, write: Writer, /, *args: Any, **kwargs: Any) -> None:
    type(trainer).create_model_card(trainer, *args, **kwargs)
    if trainer.is_world_process_zero():
        write(Path(trainer.args.output_dir), trainer.hub_model_id)


def _upload(
    model: Any, write: Writer, /, folder: str | Path, repo_id: str, files_timestamps: dict[str, float], **kwargs: Any
) -> Any:
    write(Path(folder), repo_id)
    # Only what this save changed is uploaded, and the code may have been there before.
    older = {name: time for name, time in files_timestamps.items() if name != CODE_FOLDER}
    return type(model)._upload_modified_files(model, folder, repo_id, older, **kwargs)


def watch_loading(entry_module: str) -> None:
    """Makes each model for which `from_pretrained` takes this module's `generate` save the code in its turn."""
    sys.modules[entry_module].__class__ = _WatchedModule


class _WatchedModule(ModuleType):
    def __getattribute__(self, name: str) -> Any:
        if name == "generate" and (model := _running("adjust_generation_fn")) is not None:
            write_with_model(model, write_code)
        return super().__getattribute__(name)


def _running(method: str) -> Any:
    """The object whose `method` has called us, however indirectly, or `None`."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != method:
        frame = frame.f_back
    return None if frame is None else frame.f_locals.get("self")
