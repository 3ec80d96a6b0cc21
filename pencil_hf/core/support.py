"""Which models the rule is exact on, and how much context they take."""

from typing import Any

import torch
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.integrations.fsdp import is_fsdp_managed_module

# Erasing a token means dropping its key and value. Any other kind of layer would remember it.
ERASABLE_LAYERS = {"full_attention", "sliding_attention", "attention", "global", "local", "moe", "mlp"}
LAYER_LISTS = ("layer_types", "layers_block_type", "block_types", "attention_layers")
STATEFUL_FIELDS = ("state_size", "conv_kernel", "mamba_d_state", "rescale_every", "mem_len", "chunk_size", "lru_width")
# Their forward passes accept position_ids, a mask and a cache, but do not then equal a plain pass.
OWN_CONVENTIONS = (
    *("camembert", "data2vec-text", "roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod"),
    *("dory", "moshi", "openai-gpt", "xlm"),
)
STOCK = "transformers.models."
CONTEXT_FIELDS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")


def check_architecture(config: Any) -> None:
    """Raises `NotImplementedError`, naming the cause, for a model that cannot forget a token exactly."""
    if cause := _obstacle(config):
        raise NotImplementedError(f"PENCIL cannot be exact on this {config.model_type or 'custom'} model: {cause}.")


def _obstacle(config: Any) -> str | None:
    if getattr(config, "is_encoder_decoder", False) or getattr(config, "add_cross_attention", False):
        return "it is an encoder-decoder, and the rule is defined for decoder-only models"
    config = config.get_text_config(decoder=True)
    kinds = {kind for field in LAYER_LISTS for kind in getattr(config, field, None) or ()}
    if others := sorted(kinds - ERASABLE_LAYERS):
        return f"its {', '.join(others)} layers do not keep one removable key and value for each token"
    if "local" in kinds:
        return "its local attention layers count their window in cache slots, not positions"
    if getattr(config, "attention_chunk_size", None) and not kinds:
        return "its chunked attention depends on more than each token's key and value"
    if not kinds and any(getattr(config, field, None) for field in STATEFUL_FIELDS):
        return "its recurrent or convolution layers keep erased tokens in their state"
    if getattr(config, "use_bidirectional_attention", False) in (True, "all") or not getattr(config, "is_causal", True):
        return "its attention is bidirectional"
    if _uses_alibi(config):
        return "its ALiBi bias comes from a token's place in the cache, not from position_ids"
    if config.model_type in OWN_CONVENTIONS:
        return "it has its own convention for positions, masks or the cache"
    for rope in _rope_types(config):
        if "dynamic" in rope or rope == "longrope":
            return f"its {rope} RoPE scaling changes with the length, so the kept keys would go stale"
    return None


def _uses_alibi(config: Any) -> bool:
    return config.model_type in ("bloom", "mpt") or bool(getattr(config, "alibi", False))


def _rope_types(config: Any) -> list[str]:
    rope = getattr(config, "rope_parameters", None) or {}
    per_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    return [parameters.get("rope_type") or "default" for parameters in per_layer_type or [rope]]


def context_limit(config: Any) -> int | None:
    """The most tokens that the model can read at once, or `None` if its config names no limit."""
    config = config.get_text_config(decoder=True)
    limits = (getattr(config, field, None) for field in CONTEXT_FIELDS)
    return next((limit for limit in limits if limit and limit > 0), None)


def attention_windows(config: Any) -> dict[str, int | None]:
    """How many positions back each kind of layer in the model sees, itself included; `None` for all of them."""
    config = config.get_text_config(decoder=True)
    window = getattr(config, "sliding_window", None) or None
    # A converted checkpoint may carry a sliding_window that its stock architecture never reads.
    slides = window and (hasattr(type(config), "sliding_window") or not type(config).__module__.startswith(STOCK))
    kinds = getattr(config, "layer_types", None) or ["sliding_attention" if slides else "full_attention"]
    return {kind: window if kind == "sliding_attention" else None for kind in kinds}


def layer_window(config: Any, layer: int | None) -> int | None:
    """The window of one layer. It comes from the config, because some architectures give it only to their mask."""
    windows, kinds = attention_windows(config), getattr(config, "layer_types", None)
    return windows[kinds[layer]] if kinds else next(iter(windows.values()))


def check_wrappers(model: Any) -> None:
    """Raises `NotImplementedError` for sharded weights, and for PEFT methods that act on whole sequences."""
    is_sharded = is_fsdp_managed_module(model) or is_deepspeed_zero3_enabled()
    if is_sharded and torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
        raise NotImplementedError("pencil=True does not support FSDP or ZeRO-3: processes would wait for each other.")
    wrapper = getattr(getattr(model, "prepare_inputs_for_generation", None), "__self__", None)
    if getattr(getattr(wrapper, "active_peft_config", None), "is_prompt_learning", False):
        raise NotImplementedError("pencil=True does not support prompt tuning or prefix tuning.")
    # PEFT hands these to its layers through hooks, with one entry for each row of the caller's batch.
    hooks = (hook for module in model.modules() for hook in module._forward_pre_hooks.values())
    if any({"adapter_names", "alora_offsets"} & set(getattr(hook, "keywords", ())) for hook in hooks):
        raise NotImplementedError("pencil=True does not support adapter_names or activated LoRA.")
