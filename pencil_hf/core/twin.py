"""A model's twin for flat passes: the same forward code and weights, with our attention and quicker linear layers.

The model itself is left alone, so its attention setting and training mode do not matter, and other threads may use it.
"""

import copy
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.activations import GELUTanh, NewGELUActivation
from transformers.pytorch_utils import Conv1D

from .tape import single_step

# Activations that oneDNN can apply to a product, each with its name, scalars and algorithm there.
FUSED: dict[type, tuple[str, list[float], str]] = {
    nn.Identity: ("none", [], ""),
    nn.ReLU: ("relu", [], ""),
    NewGELUActivation: ("gelu", [], "tanh"),
    GELUTanh: ("gelu", [], "tanh"),
}
USUAL_TOKENS = 16  # oneDNN chooses its layout for this many, and takes any number.
SMALL_PRODUCT = 1 << 21  # Below this many float32 multiplications, calling oneDNN costs more than it saves.


def make_twin(model: Any, attention: str, packed: bool) -> Any:
    """A copy of the module tree in evaluation mode. If `packed`, its linear layers run on packed weights."""
    config = copy.deepcopy(model.config)
    config._attn_implementation = attention
    config.output_attentions = config.output_hidden_states = False
    return _twin(model, config, packed)


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def suits_onednn(dtype: torch.dtype) -> bool:
    """Whether oneDNN is there, and multiplies `dtype` on this processor."""
    onednn: Any = torch.backends.mkldnn
    if not (onednn.is_available() and onednn.enabled and torch.backends.cpu.get_cpu_capability().startswith("AVX")):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


class PackedLinear:
    """A linear layer and one of `FUSED`, on a copy of the weights in oneDNN's layout, as `torch.compile` makes."""

    def __init__(self, layer: Any, activation: nn.Module) -> None:
        self.weight = layer.weight.T if type(layer) is Conv1D else layer.weight
        weight = self.weight.detach().contiguous()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight, USUAL_TOKENS)
        self.bias, self.activation, self.fused = layer.bias, activation.forward, FUSED[type(activation)]
        self.small_input = 0
        if weight.dtype == torch.float32 and weight.numel() <= SMALL_PRODUCT:
            self.weight, self.small_input = weight, SMALL_PRODUCT // len(weight)

    @single_step
    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if x.numel() <= self.small_input:
            return self.activation(nn.functional.linear(x, self.weight, self.bias))
        return torch.ops.mkldnn._linear_pointwise.default(x, self.packed, self.bias, *self.fused)


def _twin(module: nn.Module, config: Any, packed: bool) -> Any:
    twin = object.__new__(type(module))
    children = {
        name: None if child is None else _twin(child, config, packed) for name, child in module._modules.items()
    }
    vars(twin).update(vars(module), _modules=children, training=False, _compiled_call_impl=None)
    # Not inside PEFT's layers, which have configs of their own and look at their children's weights.
    if type(module).forward.__module__.startswith("transformers."):
        vars(twin).update(_stand_ins(twin, config, packed), config=config)
    return twin


def _stand_ins(parent: Any, config: Any, packed: bool) -> dict[str, Any]:
    """Quicker equivalents of `parent`'s children. As plain attributes they are found before the modules."""
    children = {name: child for name, child in parent.named_children() if not has_hooks(child)}
    stand_ins: dict[str, Any] = {}
    for name, child in children.items():
        if type(child) is NewGELUActivation:
            stand_ins.setdefault(name, nn.GELU("tanh"))
        if type(child) is nn.LayerNorm:
            stand_ins[name] = partial(_layer_norm, child)
        if not packed or type(child) not in (nn.Linear, Conv1D) or not suits_onednn(child.weight.dtype):
            continue
        feeds_activation = type(parent).__name__ == "GPT2MLP" and name == "c_fc"
        if feeds_activation and type(children.get("act")) in FUSED:
            stand_ins[name], stand_ins["act"] = PackedLinear(child, children["act"]), nn.Identity()
        else:
            stand_ins[name] = PackedLinear(child, nn.Identity())
    return stand_ins


def _layer_norm(norm: nn.LayerNorm, x: torch.Tensor) -> torch.Tensor:
    """The functional form takes as long to ask about cuDNN as to normalise a few tokens."""
    return torch.layer_norm(x, norm.normalized_shape, norm.weight, norm.bias, norm.eps)
