"""The models that ship in the package."""

from pathlib import Path

lazy from safetensors import SafetensorError
lazy from transformers import AutoModelForCausalLM, PreTrainedModel


def bundled_model(task: str) -> Path:
    """The folder of the bundled model for `"sat"`, `"qbf"` or `"puzzle"`, for `from_pretrained`."""
    folders = _folders()
    if task not in folders:
        raise ValueError(f"no bundled model for {task!r}; choose from {', '.join(folders)}")
    return folders[task]


def load_model(source: str | Path) -> PreTrainedModel:
    """Loads a bundled model by its task's name, a folder, or a model on the Hub. It runs no code from the source."""
    try:
        return AutoModelForCausalLM.from_pretrained(model_source(source), trust_remote_code=False)
    except SafetensorError as error:
        raise ValueError(f"the weights in {source} are damaged: {error}") from None


def model_source(source: str | Path) -> str | Path:
    """What `from_pretrained` is to be given for a bundled model's name, a folder or a name on the Hub."""
    is_folder = Path(source, "config.json").is_file()
    if isinstance(source, str) and source in _folders():
        if is_folder:
            raise ValueError(f"{source} is both a folder and a bundled model: give ./{source} or {_folders()[source]}")
        return bundled_model(source)
    if not is_folder and Path(source, "adapter_config.json").is_file():
        raise ValueError(f"{source} holds only an adapter: merge it with merge_and_unload(), and save that model")
    if not is_folder and not _is_hub_name(source):
        raise ValueError(f"{source} is not a model: expected {', '.join(_folders())}, a model's folder or a Hub name")
    return source


def _is_hub_name(source: str | Path) -> bool:
    """A missing folder under runs/, or under any folder that exists, must not fetch a stranger's model."""
    owner = Path(source).parent
    return isinstance(source, str) and source.count("/") == 1 and owner.name != "runs" and not owner.exists()


def _folders() -> dict[str, Path]:
    return {config.parent.name: config.parent for config in sorted(Path(__file__).parent.glob("*/config.json"))}
