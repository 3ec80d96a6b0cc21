"""Maintains the files that ship: `python -m pencil_hf.experiments.bundle tokenizer [RUN ...]`."""

import shutil
import sys
from pathlib import Path

from transformers import AutoConfig

from .. import bundled
from ..tasks import TASKS
from ..tasks.setting import Setting

FILES = ("*config.json", "tokenizer.json", "model.safetensors", "README.md", "recipe.json", "history.jsonl")
# A bundled model is always beside the package, so it needs no copy of the code.
ENTRY = "from pencil_hf.core.generate import generate  # noqa: F401\n"


def save_tokenizers(folder: Path) -> None:
    for name, task in TASKS.items():
        for style in task.styles:
            Setting(name, style).new_tokenizer().save_pretrained(folder / f"{name}-{style}")


def bundle(run: Path) -> None:
    """Makes a finished run the bundled model for its task."""
    folder = Path(bundled.__file__).parent / Setting.from_config(AutoConfig.from_pretrained(run)).task
    (folder / "custom_generate").mkdir(parents=True, exist_ok=True)
    (folder / "custom_generate" / "generate.py").write_text(ENTRY)
    for file in (file for pattern in FILES for file in run.glob(pattern)):
        shutil.copyfile(file, folder / file.name)


if __name__ == "__main__":
    save_tokenizers(Path(sys.argv[1]))
    for argument in sys.argv[2:]:
        bundle(Path(argument))
