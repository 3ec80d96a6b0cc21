"""Every use of a private name of transformers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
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


def attention_name(config: Any) -> str:
    return (
        config.get_text_config(decoder=True) if type(config).sub_configs else config
    )._attn_implementation or "eager"


def reads_4d_masks(config: Any) -> bool:
    """Flash attention takes any mask for padding, and flex attention wants its own kind."""
    return not any(kind in attention_name(config) for kind in ("flash", "flex", "paged"))


def mask_reading_attention(model: Any) -> str:
    """The model's attention, or the one that stands in for it where a 4D mask is needed."""
    if reads_4d_masks(model.config):
        return attention_name(model.config)
    return "sdpa" if model._supports_sdpa else "eager"


@contextmanager
def using_attention(config: Any, name: str) -> Iterator[None]:
    config, before = config.get_text_config(decoder=True), attention_name(config)
    config._attn_implementation = name
    try:
        yield
    finally:
        config._attn_implementation = before


UPLOAD = "_upload_modified_files"


def before_upload(model: Any, write: Callable[[Any, str], None]) -> None:
    """Both ways of pushing replace a saved card, and offer no public place to write it again."""
    setattr(model, UPLOAD, partial(_upload, model, write))


def _upload(model: Any, write: Any, /, folder: Any, repo_id: str, files_timestamps: dict, **kwargs: Any) -> Any:
    write(folder, repo_id)
    # Only what this save changed is uploaded, and a folder's time does not change with its files.
    files = {name: time for name, time in files_timestamps.items() if name != "custom_generate"}
    return getattr(type(model), UPLOAD)(model, folder, repo_id, files, **kwargs)
