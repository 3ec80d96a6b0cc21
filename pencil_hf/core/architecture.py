"""What a model's config says about its context and its positions."""

import inspect
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch

CONTEXT_FIELDS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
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


def unwrap(model: Any) -> Any:
    """The transformers model inside a PEFT one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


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
