"""Records the tensor operations of a model's forward pass, and plays them again for any number of tokens.

A small model spends most of a pass in Python: modules, decorators, checks. A tape keeps only the calls into PyTorch.
Two tapes, made on different numbers of tokens, show which arguments of those calls stand for that number.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from inspect import unwrap
from operator import getitem
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode, wrap_torch_function
from torch.utils.weak import WeakIdKeyDictionary

READS_VALUES = {"item", "tolist", "numpy", "nonzero", "__bool__", "__int__", "__float__", "__index__"}
MAY_DO_NOTHING = {"contiguous", "to", "float", "type_as", "dropout"}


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
    """Calls `forward(*inputs)`, on `count` tokens, and keeps its `output` and its steps."""

    def __init__(self, forward: Callable[..., Tensor], count: int, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.count = count
        self.constants: list[Any] = [None] * len(inputs)  # by slot; None for inputs and results
        self.steps: list[Step] = []
        self.read_values = False  # Python may then have branched on them.
        self._slots = WeakIdKeyDictionary({tensor: slot for slot, tensor in enumerate(inputs)})
        with self:
            self.output = forward(*inputs)
        self.output_slot = self._slots[self.output]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        result = func(*args, **kwargs)
        self.read_values |= name in READS_VALUES
        did_nothing = name in MAY_DO_NOTHING and result is args[0]
        if (_holds_tensors(result) and not did_nothing) or name == "__setitem__":
            self._note(result, self._add(func, [*args, *kwargs.values()], tuple(kwargs)))
        return result

    def _add(self, function: Any, arguments: Sequence[Any], names: tuple[str, ...] = ()) -> int:
        self.steps.append(Step(function, tuple(map(self._slot, arguments)), names, self._new_slot(None)))
        return self.steps[-1].result

    def _note(self, result: Any, slot: int) -> None:
        if isinstance(result, Tensor):
            self._slots[result] = slot
            return
        for index, part in enumerate(result or ()):
            self.steps.append(Step(getitem, (slot, self._new_slot(index)), (), self._new_slot(None)))
            self._note(part, self.steps[-1].result)

    def _slot(self, value: Any) -> int:
        if isinstance(value, Tensor):
            return self._slots[value] if value in self._slots else self._new_slot(value)
        return self._add(_gather, [type(value), *value]) if _holds_tensors(value) else self._new_slot(value)

    def _new_slot(self, constant: Any) -> int:
        self.constants.append(constant)
        return len(self.constants) - 1


def player(one: Tape, other: Tape) -> Callable[..., Tensor] | None:
    """A function of a count and the inputs that does what both tapes did, if they differ only in their counts."""
    counts = one.count, other.count
    if one.read_values or one.count == other.count or (one.steps, one.output_slot) != (other.steps, other.output_slot):
        return None
    constants, output = one.constants, one.output_slot
    pairs = enumerate(zip(constants, other.constants, strict=True))
    varying = {slot: pair for slot, pair in pairs if not _same(*pair)}

    @cache
    def constants_for(count: int) -> list[Any]:
        return [
            _resized(*varying[slot], counts, count) if slot in varying else each for slot, each in enumerate(constants)
        ]

    try:
        constants_for(one.count)
    except ValueError:
        return None

    # A result is dropped after its last use, so that its memory serves the next while it is still in the cache.
    last_uses = {slot: step for step in one.steps for slot in step.arguments if constants[slot] is None}
    last_uses.pop(output, None)
    program = [
        (_callable(step), step.arguments, step.result, [slot for slot in step.arguments if last_uses.get(slot) is step])
        for step in one.steps
    ]

    def play(count: int, *inputs: Tensor) -> Tensor:
        slots = constants_for(count).copy()
        slots[: len(inputs)], get = inputs, slots.__getitem__
        for function, arguments, result, spent in program:
            slots[result] = function(*map(get, arguments))
            for slot in spent:
                slots[slot] = None
        return slots[output]

    return play


def _same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and not isinstance(one, Tensor) and one == other)


def _resized(one: Any, other: Any, counts: tuple[int, int], count: int) -> Any:
    """What an argument that was `one` and `other` for `counts` tokens is for `count`."""
    if _same(one, other):
        return one
    if _same(one, counts[0]) and _same(other, counts[1]):
        return count
    if isinstance(one, tuple | list) and type(one) is type(other):
        return type(one)([_resized(*pair, counts, count) for pair in zip(one, other, strict=True)])
    raise ValueError("an argument depends on more than the number of tokens")


def _callable(step: Step) -> Callable[..., Any]:
    function = unwrap(step.function)  # A single step need not ask again whether it is being recorded.
    return partial(_by_name, function, step.names) if step.names else function


def _by_name(function: Any, names: tuple[str, ...], *values: Any) -> Any:
    return function(*values[: -len(names)], **dict(zip(names, values[-len(names) :], strict=True)))


def _gather(kind: type, *values: Any) -> Any:
    return kind(values)


def _holds_tensors(value: Any) -> bool:
    return any(map(_holds_tensors, value)) if isinstance(value, tuple | list) else isinstance(value, Tensor)
