"""A 4D mask that is never built: given to SDPA, it attends in SDPA's place, as PyTorch's own `CausalBias` does.

The model keeps its stock attention code and config, so nothing has to be registered or put back.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

# Checkpointing, offloading and mixed precision do these to a layer's inputs.
KEEP_THE_MASK = {"to", "detach", "contiguous", "__getitem__"}
READ_NO_VALUES = {"__get__", "__set__", "size", "dim", "is_floating_point", "__len__", "__hash__", "__repr__"}


def is_stock_sdpa(name: str) -> bool:
    """Whether attention of this name hands its mask to SDPA, with nothing of a user's in between."""
    return name == "sdpa" and ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa_attention_forward


class LazyMask(Tensor):
    """Stands for an additive mask `[1, 1, tokens, tokens]`. Any other use than SDPA's gets the real one."""

    @classmethod
    def over(cls, tokens: int, dtype: torch.dtype, device: torch.device, **fields: Any) -> Any:
        mask = torch.zeros((), dtype=dtype, device=device).expand(1, 1, tokens, tokens).as_subclass(cls)
        vars(mask).update(fields)
        return mask

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout: float) -> Tensor:
        """`[1, heads, tokens, size]` each, in and out."""
        raise NotImplementedError

    def dense(self) -> Tensor:
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is scaled_dot_product_attention:
            return _sdpa(*args, **kwargs)
        if func.__name__ in READ_NO_VALUES | KEEP_THE_MASK and isinstance(mask := args[0], cls):
            with torch._C.DisableTorchFunctionSubclass():
                result = func(*args, **kwargs)
                if func.__name__ in READ_NO_VALUES:
                    return result
                if result.shape == mask.shape:
                    return mask
        if not any(isinstance(each, cls) for each in tree_leaves((args, kwargs))):
            return NotImplemented
        args, kwargs = tree_map_only(LazyMask, lambda mask: mask.dense(), (args, kwargs))
        return func(*args, **kwargs)


def _sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: LazyMask,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    kind = query.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind) and query.dtype != torch.float64:
        query, key, value = (part.to(torch.get_autocast_dtype(kind)) for part in (query, key, value))
    return attn_mask.attend(query, key, value, query.shape[-1] ** -0.5 if scale is None else scale, dropout_p)
