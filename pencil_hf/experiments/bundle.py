"""Maintains the files that ship: `python -m pencil_hf.experiments.bundle tokenizer [RUN ...]`."""

import sys
from pathlib import Path

from transformers import AutoConfig, GenerationConfig

from .. import bundled
from ..core.saving import CODE_FOLDER, point_to_code
from ..tasks import TASKS
from ..tasks.setting import Setting

FILES = ("*config.json", "tokenizer.json", "model.safetensors", "README.md", "recipe.json", "history.jsonl")
# A bundled model is always beside the package, so it needs no copy of the code.
CODE = {
    "generate.py": "from pencil_hf.hf.loading import generate  # noqa: F401\n",
    "loader.py": "from pencil_hf.hf.loading import PencilModel  # noqa: F401\n",
}


def save_tokenizers(folder: Path) -> None:
    for name, task in TASKS.items():
        for style in task.styles:
            Setting(name, style).new_tokenizer().save_pretrained(folder / f"{name}-{style}")


def bundle(run: Path) -> None:
    """Makes a finished run the bundled model for its task."""
    folder = Path(bundled.__file__).parent / Setting.from_config(AutoConfig.from_pretrained(run)).task
    (folder / CODE_FOLDER).mkdir(parents=True, exist_ok=True)
    for name, code in CODE.items():
        (folder / CODE_FOLDER / name).write_text(code)
    for file in (file for pattern in FILES for file in run.glob(pattern)):
        (folder / file.name).write_bytes(file.read_bytes())
    # A pipeline samples unless the model says otherwise.
    GenerationConfig.from_pretrained(folder, do_sample=False).save_pretrained(folder)
    point_to_code(folder)


if __name__ == "__main__":
    save_tokenizers(Path(sys.argv[1]))
    for argument in sys.argv[2:]:
        bundle(Path(argument))
