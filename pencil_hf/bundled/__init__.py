"""The models that ship in the package."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def bundled_model(task: str) -> Path:
    """The folder of the bundled model for `"sat"`, `"qbf"` or `"puzzle"`, for `from_pretrained`."""
    folders = _folders()
    if task not in folders:
        raise ValueError(f"no bundled model for {task!r}; choose from {', '.join(folders)}")
    return folders[task]


def load_model(source: str | Path) -> "PreTrainedModel":
    """Loads a bundled model by its task's name, a folder, or a model on the Hub. It runs no code from the source."""
    from transformers import AutoModelForCausalLM

    if isinstance(source, str) and source in _folders():
        source = bundled_model(source)
    elif not Path(source, "config.json").is_file() and (Path(source).exists() or str(source).count("/") != 1):
        raise ValueError(f"{source} is not a model: expected {', '.join(_folders())}, a model's folder or a Hub name")
    return AutoModelForCausalLM.from_pretrained(source, trust_remote_code=False)


def _folders() -> dict[str, Path]:
    return {config.parent.name: config.parent for config in sorted(Path(__file__).parent.glob("*/config.json"))}
