"""What a model's config says about how it can forget a token."""

import inspect
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

STOCK = "transformers.models."
LAYER_LISTS = ("layer_types", "layers_block_type", "block_types", "attention_layers")
CONTEXT_FIELDS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
MASKED_LAYERS = {"full_attention", "sliding_attention", "attention", "global", "moe", "mlp"}
# Any of these, on a model that does not list its layers, means a recurrent state or attention in chunks.
STATE_FIELDS = (
    *("state_size", "conv_kernel", "mamba_d_state", "rescale_every", "mem_len", "lru_width"),
    *("chunk_size", "attention_chunk_size"),
)
# They count positions from their padding token's id.
OWN_POSITIONS = {
    "camembert",
    "data2vec-text",
    "roberta",
    "roberta-prelayernorm",
    "xlm-roberta",
    "xlm-roberta-xl",
    "xmod",
}
# They take position_ids, a 4D mask and a cache, but have their own convention for one of them.
OWN_CONVENTIONS = OWN_POSITIONS | {
    "dory",
    "git",
    "gpt_neox_japanese",
    "llama4",
    "llama4_text",
    "moshi",
    "openai-gpt",
    "xlm",
}
# They are causal only where this field of their config says so.
CAUSAL_IF = {
    **dict.fromkeys(OWN_POSITIONS, ("is_decoder", True)),
    **dict.fromkeys(("bert", "bert-generation", "big_bird", "electra", "ernie", "megatron-bert"), ("is_decoder", True)),
    **dict.fromkeys(("reformer", "rembert", "roc_bert", "roformer"), ("is_decoder", True)),
    **{"xlm": ("causal", True), "xlnet": ("attn_type", "uni"), "cpmant": ("is_causal", True)},
}


def unwrap(model: Any) -> Any:
    """The transformers model inside a PEFT one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def check_architecture(config: Any) -> None:
    """Raises `NotImplementedError`, naming the cause, unless the model is a causal LM."""
    text = config.get_text_config(decoder=True)
    field, causal = CAUSAL_IF.get(text.model_type, ("is_causal", True))
    if getattr(config, "is_encoder_decoder", False) or getattr(config, "add_cross_attention", False):
        cause = "it is an encoder-decoder"
    elif getattr(text, field, text.model_type not in CAUSAL_IF) != causal or getattr(
        text, "use_bidirectional_attention", False
    ) in (True, "all"):
        cause = "its attention is bidirectional"
    else:
        return
    raise NotImplementedError(f"PENCIL is defined for causal LMs, and not for this {config.model_type} model: {cause}.")


def erases_by_mask(model: Any) -> bool:
    """Whether a token's keys and values are all that the model keeps of it, and `position_ids` all its position.

    A mask can then hide the token, so that one row holds many contexts and one cache many sequences.
    """
    config = model.config.get_text_config(decoder=True)
    kinds = {kind for field in LAYER_LISTS for kind in getattr(config, field, None) or ()}
    has_state = kinds - MASKED_LAYERS if kinds else any(getattr(config, field, None) for field in STATE_FIELDS)
    return (
        not has_state
        and not getattr(config, "alibi", False)
        and config.model_type not in OWN_CONVENTIONS
        and "position_ids" in forward_parameters(model)
    )


def rule_holders(model: Any) -> list[Any]:
    """The modules on which `forward` follows the rule. The outermost that is called does the work.

    TRL's fused head calls the body, some heads call the decoder inside it, and RWKV's head drops the mask.
    """
    head = [model] if model.config.model_type == "rwkv" else []
    return list(dict.fromkeys([*head, model.base_model, model.base_model.get_decoder()]))


def forward_parameters(module: Any) -> tuple[str, ...]:
    """Those of its class, whatever has wrapped the instance's."""
    return _parameters(type(module).forward)


@cache
def _parameters(method: Any) -> tuple[str, ...]:
    return tuple(inspect.signature(method).parameters)[1:]


def context_limit(config: Any) -> int | None:
    """The most tokens that the model can read at once, or `None` if its config names no limit."""
    config = config.get_text_config(decoder=True)
    limit = next((limit for field in CONTEXT_FIELDS if (limit := getattr(config, field, None) or 0) > 0), None)
    return int(limit * rope["factor"]) if limit and (rope := _rope(config, "dynamic")) else limit


def rope_length(config: Any) -> Callable[[int], int] | None:
    """For RoPE whose angles follow the length: from a context's length to the longest that gets the same ones."""
    config = config.get_text_config(decoder=True)
    if rope := _rope(config, "longrope"):
        short = rope["original_max_position_embeddings"]
        return lambda length: short if length <= short else sys.maxsize
    return partial(max, config.max_position_embeddings) if _rope(config, "dynamic") else None


def reset_rope(module: Any) -> None:
    """Dynamic RoPE keeps the angles of its longest pass so far. This has it work them out anew."""
    if _rope(module.config.get_text_config(decoder=True), "dynamic"):
        position = torch.zeros(1, 1, dtype=torch.long, device=module.device)
        for each in module.modules():
            kinds = getattr(each, "rope_type", None)
            for layer_type in [None] if kinds == "dynamic" else kinds if isinstance(kinds, dict) else ():
                each.forward(position.float(), position, *filter(None, [layer_type]))


def _rope(config: Any, kind: str) -> dict[str, Any] | None:
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer = [value for value in rope.values() if isinstance(value, dict)]
    return next((each for each in by_layer or [rope] if each.get("rope_type") == kind), None)


def attention_windows(config: Any) -> dict[str, int | None]:
    """How many positions back each kind of layer in the model sees, itself included; `None` for all of them."""
    config = config.get_text_config(decoder=True)
    window = getattr(config, "sliding_window", None) or None
    # A converted checkpoint may carry a sliding_window that its stock architecture never reads.
    slides = window and (hasattr(type(config), "sliding_window") or not type(config).__module__.startswith(STOCK))
    kinds = getattr(config, "layer_types", None) or ["sliding_attention" if slides else "full_attention"]
    return {kind: window if kind == "sliding_attention" else None for kind in kinds}


def layer_masks(windows: dict[str, int | None], mask_for_window: Any) -> Any:
    """A model's `attention_mask`: one 4D mask, or one for each kind of layer. They are marked as following the rule."""
    masks = {kind: mask_for_window(window) for kind, window in windows.items()}
    for mask in masks.values():
        mask.follows_rule = True
    return masks if len(masks) > 1 else next(iter(masks.values()))


def additive_mask(visible: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The one form of 4D mask that every kind of attention reads alike."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)
