"""Gives a traced graph its memory, and makes it a table of instructions."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor

from ..batch import Batch
from . import instructions as op
from .interpreter import execute
from .simd import LANES
from .symbols import COLUMN_BITS, Step
from .tracing import Trace

OPERANDS = ("out", "a", "b")


class Program:
    """A forward pass for any number of tokens. A register has a row for each; those that never live at once share."""

    def __init__(self, trace: Trace) -> None:
        self.trace, registers = trace, trace.graph.registers
        steps = _with_selection(trace)
        self.starts, self.strides, self.token_bytes = _allocate(steps, registers, trace.logits)
        self.steps = np.zeros(len(steps), op.INSTRUCTION)
        for name in ("op", "width"):
            self.steps[name] = [getattr(step, name) for step in steps]
        # An operand's address is its offset and, for a register, the start of the memory and a multiple of its rows.
        self.places = {}
        for name in OPERANDS:
            numbers, columns = np.divmod([getattr(step, name) for step in steps], 1 << COLUMN_BITS)
            constants = [each.data_ptr() if isinstance(each := registers[number], Tensor) else 0 for number in numbers]
            self.steps[name], self.steps[f"{name}_stride"] = 4 * columns + constants, self.strides[numbers]
            self.places[name] = self.strides[numbers] > 0, self.starts[numbers]
        for row, step in zip(self.steps, steps, strict=True):
            for name, value in step.fields.items():
                row[name] = value
        products = self.steps[np.isin(self.steps["op"], (op.OUTER, op.DOT))]
        self.token_work = int(products["width"] @ products["depth"])

    def refresh(self) -> None:
        for derivation in self.trace.derivations:
            derivation.repeat()


class Workspace:
    """One engine's memory for a program, for up to `capacity` tokens."""

    def __init__(self, program: Program, capacity: int) -> None:
        self.program, self.capacity = program, capacity
        self.memory = torch.empty(capacity * program.token_bytes // 4, dtype=torch.float32, device="cpu")
        self.steps = program.steps.copy()
        for name, (is_register, starts) in program.places.items():
            self.steps[name] += is_register * (self.memory.data_ptr() + starts * capacity)
        self.ids, self.positions = (self._view(register << COLUMN_BITS, 1)[:, 0] for register in (0, 1))
        self.logits = self._view(program.trace.logits, program.trace.vocabulary)

    def run(self, batch: Batch, layers: np.ndarray) -> Tensor:
        """The logits, which the next pass overwrites."""
        count = len(batch.tokens)
        self.ids[:count], self.positions[:count] = batch.tokens, batch.positions
        execute(self.steps, layers, batch, count * self.program.token_work)
        return torch.from_numpy(self.logits[: len(batch.wanted)])

    def _view(self, cell: int, width: int) -> np.ndarray:
        register, column = divmod(cell, 1 << COLUMN_BITS)
        start, stride = self.program.starts[register] * self.capacity // 4, self.program.strides[register] // 4
        rows = self.memory.numpy()[start : start + stride * self.capacity].reshape(self.capacity, stride)
        return rows[:, column : column + width]


def _registers(step: Step) -> list[int]:
    return [getattr(step, name) >> COLUMN_BITS for name in OPERANDS]


def _with_selection(trace: Trace) -> list[Step]:
    """After the last attention, only the tokens whose logits are wanted go on."""
    steps, registers = trace.graph.steps, trace.graph.registers
    cut = 1 + max(index for index, step in enumerate(steps) if step.op == op.ATTEND)
    before, after = ({number for step in part for number in _registers(step)} for part in (steps[:cut], steps[cut:]))
    widths = {number << COLUMN_BITS: registers[number] for number in sorted((before | {0, 1}) & after)}
    moves = [Step(op.SELECT, width, cell, cell, cell, {}) for cell, width in widths.items() if isinstance(width, int)]
    return steps[:cut] + moves + steps[cut:]


def _allocate(steps: list[Step], registers: list[int | Tensor], logits: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Each register's start and stride, as bytes for one token, and the bytes that a token takes in all."""
    last_uses = {number: index for index, step in enumerate(steps) for number in _registers(step)}
    last_uses |= dict.fromkeys((0, 1, logits >> COLUMN_BITS), len(steps))
    starts, strides, size = np.zeros(len(registers), np.int64), np.zeros(len(registers), np.int64), 0
    free: dict[int, list[int]] = defaultdict(list)
    for index, numbers in enumerate([[0, 1], *map(_registers, steps)], -1):
        own = {number: width for number in numbers if isinstance(width := registers[number], int)}
        for number, width in own.items():
            if not strides[number]:
                # An odd number of vectors, so that the rows of a tile do not compete for one set of the cache.
                strides[number] = stride = 4 * LANES * (-(-width // LANES) | 1)
                starts[number], size = (free[stride].pop(), size) if free[stride] else (size, size + stride)
        for number in own:
            if last_uses[number] == index:
                free[strides[number]].append(starts[number])
    return starts, strides, size
