"""A model's twin for flat passes: the same forward code and weights, with our attention and kernels.

The model itself is left alone, so its attention setting and training mode do not matter, and other threads may use it.
"""

import copy
from ctypes import CDLL
from typing import Any

from torch import nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from .kernels import ACTIVATIONS, KernelLayerNorm, PackedLinear


def make_twin(model: Any, attention: str, kernels: CDLL | None) -> Any:
    """A copy of the module tree in evaluation mode. With `kernels`, its linear layers run on packed weights."""
    config = copy.deepcopy(model.config)
    config._attn_implementation = attention
    config.output_attentions = config.output_hidden_states = False
    return _twin(model, config, kernels)


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _twin(module: nn.Module, config: Any, kernels: CDLL | None) -> Any:
    twin = object.__new__(type(module))
    children = {
        name: None if child is None else _twin(child, config, kernels) for name, child in module._modules.items()
    }
    vars(twin).update(vars(module), _modules=children, training=False, _compiled_call_impl=None)
    # Not inside PEFT's layers, which have configs of their own and look at their children's weights.
    if type(module).forward.__module__.startswith("transformers."):
        vars(twin).update(_stand_ins(twin, config, kernels), config=config)
    return twin


def _stand_ins(parent: Any, config: Any, kernels: CDLL | None) -> dict[str, Any]:
    """Quicker equivalents of `parent`'s children. As plain attributes they are found before the modules."""
    children = {name: child for name, child in parent.named_children() if not has_hooks(child)}
    stand_ins: dict[str, Any] = {}
    for name, child in children.items():
        if type(child) is NewGELUActivation:
            stand_ins.setdefault(name, nn.GELU("tanh"))
        elif kernels and type(child) is nn.LayerNorm and KernelLayerNorm.suits(child):
            stand_ins[name] = KernelLayerNorm(kernels, child)
        elif kernels and type(child) in (nn.Linear, Conv1D):
            weight = child.weight.T if type(child) is Conv1D else child.weight
            if weight.shape[1] % 2:  # bfloat16 is packed in pairs
                continue
            activation = None
            feeds_activation = type(parent).__name__ == "GPT2MLP" and name == "c_fc" and "act" in children
            if feeds_activation and config.activation_function in ACTIVATIONS:
                activation, stand_ins["act"] = config.activation_function, nn.Identity()
            stand_ins[name] = PackedLinear(kernels, weight.detach(), child.bias, activation)
    return stand_ins
