"""Whether a model can follow the rule, and how it can forget a token."""

from typing import Any

from ..core.architecture import OWN_POSITIONS, forward_parameters

STOCK = "transformers.models."
LAYER_LISTS = ("layer_types", "layers_block_type", "block_types", "attention_layers")
MASKED_LAYERS = {"full_attention", "sliding_attention", "attention", "global", "moe", "mlp"}
# Any of these, on a model that does not list its layers, means a recurrent state or attention in chunks.
STATE_FIELDS = (
    *("state_size", "conv_kernel", "mamba_d_state", "rescale_every", "mem_len", "lru_width"),
    *("chunk_size", "attention_chunk_size"),
)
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


def attention_windows(config: Any) -> dict[str, int | None]:
    """How many positions back each kind of layer in the model sees, itself included; `None` for all of them."""
    config = config.get_text_config(decoder=True)
    window = getattr(config, "sliding_window", None) or None
    # A converted checkpoint may carry a sliding_window that its stock architecture never reads.
    slides = window and (hasattr(type(config), "sliding_window") or not type(config).__module__.startswith(STOCK))
    kinds = getattr(config, "layer_types", None) or ["sliding_attention" if slides else "full_attention"]
    return {kind: window if kind == "sliding_attention" else None for kind in kinds}
