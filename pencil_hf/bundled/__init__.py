"""The models that ship in the package."""

from pathlib import Path


def bundled_model(task: str) -> Path:
    """The folder of the bundled model for `"sat"`, `"qbf"` or `"puzzle"`, for `from_pretrained`."""
    folders = {config.parent.name: config.parent for config in sorted(Path(__file__).parent.glob("*/config.json"))}
    if task not in folders:
        raise ValueError(f"no bundled model for {task!r}; choose from {', '.join(folders)}")
    return folders[task]
