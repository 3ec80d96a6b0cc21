"""Records one call of a model and plays it again on the same memory, as a CUDA graph does on a GPU.

A small model spends most of a pass in Python: modules, decorators, reshapes. With every tensor kept in place the
reshapes are done once, and what is left is a short list of operations.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode, wrap_torch_function

Step = Callable[[], Any]

READS_VALUES = {"item", "tolist", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__"}
TAKES_OUT = {"add", "mul", "neg", "cat", "rsqrt", "addmm"}
WRITES_IN_PLACE = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


def single_step(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Has a tape call `function` again each time, so that what happens inside it may change."""
    return wrap_torch_function(lambda *args: [each for each in args if isinstance(each, torch.Tensor)])(function)


class Tape(TorchFunctionMode):
    """Records the tensor operations of its `with` block. `play` does them again on what the inputs then hold."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []
        self.is_playable = True  # Not if Python saw a tensor's values, and may have branched on them.

    def play(self) -> None:
        for step in self.steps:
            step()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = func.__name__
        if name in READS_VALUES:
            self.is_playable = False
        elif name in WRITES_IN_PLACE or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace"):
            self.steps.append(partial(func, *args, **kwargs))
        elif _is_new(result, [*args, *kwargs.values()]):
            self.is_playable &= isinstance(result, torch.Tensor)
            self.steps.append(_into(result, func, args, kwargs))
        return result


def _is_new(result: Any, arguments: list[Any]) -> bool:
    """Whether `result` holds tensors with memory of their own. A view follows its source with no step."""
    first = result[0] if isinstance(result, tuple | list) and result else result
    if not isinstance(first, torch.Tensor):
        return False
    memory = first.untyped_storage().data_ptr()
    sources = [each for each in arguments if isinstance(each, torch.Tensor) and not each.is_mkldnn]
    return all(source.untyped_storage().data_ptr() != memory for source in sources)


def _into(result: torch.Tensor, func: Any, args: Any, kwargs: dict[str, Any]) -> Step:
    """The step that computes `result` again in its own memory."""
    if func.__name__ in TAKES_OUT:
        return partial(getattr(torch, func.__name__), *args, **kwargs, out=result)
    return lambda: result.copy_(func(*args, **kwargs))
