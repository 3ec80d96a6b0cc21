"""4D masks, and the kinds of attention that read them. transformers keeps the kind under a private name."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def attention_name(config: Any) -> str:
    config = config.get_text_config(decoder=True) if type(config).sub_configs else config
    return config._attn_implementation or "eager"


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


def layer_masks(windows: dict[str, int | None], mask_for_window: Any) -> Any:
    """A model's `attention_mask`: one 4D mask, or one for each kind of layer. They are marked as following the rule."""
    masks = {kind: mask_for_window(window) for kind, window in windows.items()}
    for mask in masks.values():
        mask.follows_rule = True
    return masks if len(masks) > 1 else next(iter(masks.values()))


def additive_mask(visible: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The one form of 4D mask that every kind of attention reads alike."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)
