"""A model's twin for flat passes: the same forward code and weights, with less overhead around each operation.

The model itself is left alone, so its attention setting and training mode do not matter, and other threads may use it.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

Layer = Callable[[torch.Tensor], torch.Tensor]

# oneDNN's name for an activation that it applies while a product is still in the registers.
FUSED_ACTIVATIONS = {"gelu_new": "tanh", "gelu_pytorch_tanh": "tanh"}


def make_twin(model: Any, attention: str, pack: bool) -> Any:
    """A copy of the module tree in evaluation mode. With `pack`, it holds the matrices in oneDNN's own layout."""
    config = copy.deepcopy(model.config)
    config._attn_implementation = attention
    config.output_attentions = config.output_hidden_states = False
    return _twin(model, config, pack)


def _twin(module: nn.Module, config: Any, pack: bool) -> Any:
    children = {name: child if child is None else _twin(child, config, pack) for name, child in module._modules.items()}
    if type(module).__module__.startswith("transformers."):
        plain = {name: child for name, child in children.items() if child is not None and not _has_hooks(child)}
        shortcuts = {name: _shortcut(child, pack) for name, child in plain.items()}
        if pack and type(module).__name__ == "GPT2MLP" and {"c_fc", "act"} <= plain.keys():
            shortcuts |= _fused(plain["c_fc"], FUSED_ACTIVATIONS.get(config.activation_function))
    else:
        shortcuts = {}  # PEFT's layers, for one, look inside their children.

    twin = object.__new__(type(module))
    # Plain attributes are found without nn.Module's slow __getattr__.
    vars(twin).update(vars(module), **module._parameters, **module._buffers, **children | shortcuts)
    vars(twin).update(_modules=children, training=False, _compiled_call_impl=None)
    if "config" in vars(module) and type(module).__module__.split(".")[0] != "peft":
        vars(twin)["config"] = config
    return twin


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _shortcut(module: Any, pack: bool) -> Any:
    kind = type(module)
    if kind is nn.Dropout:
        return _unchanged
    if kind is NewGELUActivation:
        return nn.GELU("tanh").forward
    if kind is nn.LayerNorm:
        arguments = module.normalized_shape, module.weight, module.bias, module.eps
        return lambda x: torch.layer_norm(x, *arguments)
    if kind in (nn.Linear, Conv1D):
        return _packed(module) if pack else module.forward
    return module


def _unchanged(x: torch.Tensor) -> torch.Tensor:
    return x


def _fused(linear: Any, gelu: str | None) -> dict[str, Layer]:
    return {"c_fc": _packed(linear, "gelu", gelu), "act": _unchanged} if gelu and type(linear) is Conv1D else {}


def can_pack(dtype: torch.dtype) -> bool:
    """Whether this build of PyTorch, on this processor, multiplies packed matrices of this type."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _packed(linear: Any, activation: str = "none", variant: str = "") -> Layer:
    weight = linear.weight.T if type(linear) is Conv1D else linear.weight
    packed, bias = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 32), linear.bias
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: multiply(x, packed, bias, activation, [], variant)
