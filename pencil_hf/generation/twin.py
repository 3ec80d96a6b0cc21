"""A model's twin for flat passes: the same forward code and weights, with our attention.

The model itself is left alone, so its attention setting and training mode do not matter, and other threads may use it.
"""

import copy
from typing import Any

from torch import nn
from transformers.activations import NewGELUActivation


def make_twin(model: Any, attention: str) -> Any:
    """A copy of the module tree in evaluation mode."""
    config = copy.deepcopy(model.config)
    config._attn_implementation = attention
    config.output_attentions = config.output_hidden_states = False
    return _twin(model, config)


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _twin(module: nn.Module, config: Any) -> Any:
    twin = object.__new__(type(module))
    children = {name: None if child is None else _twin(child, config) for name, child in module._modules.items()}
    vars(twin).update(vars(module), _modules=children, training=False, _compiled_call_impl=None)
    # Not inside PEFT's layers, which have configs of their own and look at their children's weights.
    if type(module).forward.__module__.startswith("transformers."):
        vars(twin).update(_stand_ins(twin, config), config=config)
    return twin


def _stand_ins(parent: Any, config: Any) -> dict[str, Any]:
    """Quicker equivalents of `parent`'s children. As plain attributes they are found before the modules."""
    return {
        name: nn.GELU("tanh")
        for name, child in parent.named_children()
        if type(child) is NewGELUActivation and not has_hooks(child)
    }
