"""When a compiled pass may stand in for a model's `forward`: while only stock code would run, on the same objects."""

import sys
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.modules import module as torch_module
from torch.utils.hooks import RemovableHandle

# Ours do nothing in the engine's passes, and transformers' only collect outputs that were asked for.
HARMLESS_HOOKS = ("pencil_hf.", "transformers.utils.output_capturing")
GLOBAL_HOOKS = [torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks]
STOCK_PACKAGES = {"torch", "transformers", "peft", "kernels", "pencil_hf"}


class Guard:
    """A snapshot of everything that decides what a model's `forward` does, but for the values of its tensors."""

    def __init__(self, model: Any) -> None:
        modules = list(model.modules())
        hooks = [*GLOBAL_HOOKS, *(each for m in modules for each in (m._forward_pre_hooks, m._forward_hooks))]
        attributes = [vars(model.config), *map(vars, modules)]
        # Children, weights, and settings such as an adapter's scale.
        nested = [value for each in attributes for value in each.values() if isinstance(value, dict | list | set)]
        self.classes: list[Any] = list(set(map(type, modules)))
        # The classes' methods, and the functions that those call.
        sources = {sys.modules.get(cls.__module__, functional) for cls in self.classes} | {functional}
        self.watched: list[Any] = [*attributes, *GLOBAL_HOOKS, *nested, *map(vars, [*self.classes, *sources])]
        self.tensors = [*model.parameters(), *model.buffers()]
        self.copies, self.state = [each.copy() for each in self.watched], self._state()
        self.glimpse = self._glimpse()
        self.is_stock = (
            all(
                getattr(hook, "__module__", "").startswith(HARMLESS_HOOKS)
                for hook in chain(*(each.values() for each in hooks))
            )
            and not any("forward" in each or each.get("_compiled_call_impl") for each in attributes)
            and all(_is_stock(cls.forward) for cls in self.classes)
            and all(type(each) in (Tensor, torch.nn.Parameter) and each.is_cpu for each in self.tensors)
            and not torch.is_autocast_enabled("cpu")
        )

    def holds(self) -> bool:
        self.glimpse = self._glimpse()
        try:
            return self.watched == self.copies and self.state == self._state()
        except RuntimeError:  # One tensor took another's place, and they were compared.
            return False

    def still_holds(self) -> bool:
        """Quick enough for every pass. It notices hooks, patched classes and autocast; `holds` sees the rest."""
        return self.glimpse == self._glimpse() or self.holds()

    def _glimpse(self) -> tuple[Any, ...]:
        return RemovableHandle.next_id, torch.is_autocast_enabled("cpu"), *map(attrgetter("forward"), self.classes)

    def _state(self) -> tuple[Any, ...]:
        return *self._glimpse()[1:], *map(Tensor.data_ptr, self.tensors)


def _is_stock(function: Any) -> bool:
    """By the module that it was written in, because a wrapper can copy a name."""
    package = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    inner = getattr(function, "__wrapped__", None)
    return package in STOCK_PACKAGES and (inner is None or _is_stock(inner))
