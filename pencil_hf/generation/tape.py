"""Records the tensor operations of a model's forward pass, and plays them again for any number of tokens.

A small model spends most of a pass in Python: modules, decorators, checks. A tape keeps only the calls into PyTorch.
"""

from collections.abc import Callable, Sequence
from functools import partial
from inspect import unwrap
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, wrap_torch_function
from torch.utils.weak import WeakIdKeyDictionary

READS_VALUES = {"item", "tolist", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__"}
MAY_DO_NOTHING = {"contiguous", "to", "float", "type_as", "dropout"}
COUNT = 0  # The slot that holds the number of tokens. The inputs come next.


def single_step(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Has a tape call `function` again each time, so that what happens inside it may change."""
    return wrap_torch_function(lambda *args: [each for each in args if isinstance(each, Tensor)])(function)


class Step(NamedTuple):
    """`slots[result] = function(*slots[arguments])`, where the last arguments go by `names`."""

    function: Any
    arguments: tuple[int, ...]
    names: tuple[str, ...]
    result: int


class Tape(TorchFunctionMode):
    """One call of `forward(*inputs)` on `count` tokens.

    Every integer that equals `count` is taken for the number of tokens. That may be chance, and other values may
    depend on that number, so play a tape only if it `repeats` one that was made with another count.
    """

    def __init__(self, forward: Callable[..., Tensor], count: int, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.count = count
        self.constants: list[Any] = [None] * (1 + len(inputs))  # by slot
        self.steps: list[Step] = []
        self.read_values = False  # Python may then have branched on them.
        self._slots = WeakIdKeyDictionary({tensor: slot for slot, tensor in enumerate(inputs, 1)})
        with self:
            self.output = forward(*inputs)
        self.output_slot = self._slot(self.output)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        result = func(*args, **kwargs)
        self.read_values |= name in READS_VALUES
        did_nothing = name in MAY_DO_NOTHING and result is args[0] and not kwargs.get("training")
        if (_holds_tensors(result) and not did_nothing) or name == "__setitem__":
            self._add(func, [*args, *kwargs.values()], tuple(kwargs), result)
        return result

    def _add(self, function: Any, arguments: Sequence[Any], names: tuple[str, ...] = (), result: Any = None) -> int:
        step = Step(function, tuple(map(self._slot, arguments)), names, self._constant(None))
        self.steps.append(step)
        if isinstance(result, Tensor):
            self._slots[result] = step.result
        for index, part in enumerate(result if isinstance(result, tuple | list) else ()):
            self.steps.append(Step(getitem, (step.result, self._constant(index)), (), self._constant(None)))
            self._slots[part] = self.steps[-1].result
        return step.result

    def _slot(self, value: Any) -> int:
        if isinstance(value, Tensor) and value in self._slots:
            return self._slots[value]
        if isinstance(value, tuple | list) and (_holds_tensors(value) or self.count in value):
            return self._add(_as_list if isinstance(value, list) else _as_tuple, value)
        return COUNT if type(value) is int and value == self.count else self._constant(value)

    def _constant(self, value: Any) -> int:
        self.constants.append(value)
        return len(self.constants) - 1

    def repeats(self, other: "Tape") -> bool:
        """Whether the two differ in nothing but their counts."""
        return self.count != other.count and not self.read_values and self._summary() == other._summary()

    def _summary(self) -> tuple[list[Step], list[Any], int]:
        return self.steps, [id(each) if isinstance(each, Tensor) else each for each in self.constants], self.output_slot

    def player(self) -> Callable[..., Tensor]:
        """A function of a count and the inputs, that does what `forward` would."""
        constants, output = self.constants, self.output_slot
        # A result is dropped after its last use, so that its memory serves the next while it is still in the cache.
        last_uses = {slot: index for index, step in enumerate(self.steps) for slot in step.arguments if slot != output}
        program = [
            (
                partial(_by_name, unwrap(function), names) if names else unwrap(function),
                arguments,
                result,
                [slot for slot in arguments if constants[slot] is None and last_uses.get(slot) == index],
            )
            for index, (function, arguments, names, result) in enumerate(self.steps)
        ]

        def play(*inputs: Any) -> Tensor:
            slots = [*inputs, *constants[len(inputs) :]]
            get = slots.__getitem__
            for function, arguments, result, spent in program:
                slots[result] = function(*map(get, arguments))
                for slot in spent:
                    slots[slot] = None
            return slots[output]

        return play


def _holds_tensors(value: Any) -> bool:
    return any(map(torch.is_tensor, value)) if isinstance(value, tuple | list) else isinstance(value, Tensor)


def _by_name(function: Any, names: tuple[str, ...], *values: Any) -> Any:
    return function(*values[: -len(names)], **dict(zip(names, values[-len(names) :], strict=True)))


def _as_tuple(*values: Any) -> tuple[Any, ...]:
    return values


def _as_list(*values: Any) -> list[Any]:
    return list(values)
