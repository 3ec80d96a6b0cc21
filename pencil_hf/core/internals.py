"""Every use that the core makes of a private name of transformers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from transformers import LogitsProcessorList, PrefixConstrainedLogitsProcessor


def merge_generation_config(model: Any, given: Any, arguments: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config that the stock `generate` would use, and the arguments that are no part of one."""
    return model._prepare_generation_config(given, **arguments)


def build_processors(model: Any, config: Any, given: list[Any], allowed_tokens: Any) -> list[Any]:
    """The logits processors that the stock `generate` would use, in its order."""
    config._eos_token_tensor = config.eos_token_id or None
    return model._get_logits_processor(
        generation_config=config,
        input_ids_seq_length=1,
        prefix_allowed_tokens_fn=allowed_tokens,
        logits_processor=LogitsProcessorList(given),
        device=model.device,
    )


def for_batch_row(processor: Any, row: int) -> Any:
    """`prefix_allowed_tokens_fn` is told the prompt's place in the caller's batch, not in our batch of one."""
    if type(processor) is not PrefixConstrainedLogitsProcessor:
        return processor
    allowed = processor._prefix_allowed_tokens_fn
    return PrefixConstrainedLogitsProcessor(lambda _, ids: allowed(row, ids), num_beams=1)


def keep_custom_entries(generation_config: Any) -> None:
    """A generation config that was derived from a model's config would lose them on loading."""
    generation_config._from_model_config = False


def from_config(architecture: Any, config: Any, **settings: Any) -> Any:
    return architecture._from_config(config, **settings)


UPLOAD = "_upload_modified_files"


def before_upload(model: Any, write: Callable[[Any, str], None]) -> None:
    """Both ways of pushing replace a saved card, and offer no public place to write it again."""
    setattr(model, UPLOAD, partial(_upload, model, write))


def _upload(model: Any, write: Any, /, folder: Any, repo_id: str, files_timestamps: dict, **kwargs: Any) -> Any:
    write(folder, repo_id)
    # Only what this save changed is uploaded, and a folder's time does not change with its files.
    files = {name: time for name, time in files_timestamps.items() if name != "custom_generate"}
    return getattr(type(model), UPLOAD)(model, folder, repo_id, files, **kwargs)
