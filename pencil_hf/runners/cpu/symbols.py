"""Symbolic tensors, whose arithmetic writes instructions.

Outside attention a model treats every token alike and by itself. So each number in a pass is some column of some
register, for one token. A symbol holds, for each element of a tensor, which one that is. Views, slices and
concatenations then need no code at all: they move the symbols as they would the numbers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..batch import Attention
from ..packed import Unsupported
from . import instructions as op

# An element's code is `(register << COLUMN_BITS | column) << TOKEN_BITS | token`. Without the token it is a cell.
COLUMN_BITS, TOKEN_BITS = 28, 3
ANY_TOKEN = (1 << TOKEN_BITS) - 1  # that of a constant


class Step(NamedTuple):
    """An instruction whose operands are still cells."""

    op: int
    width: int
    out: int
    a: int
    b: int
    fields: dict[str, int]


class Graph:
    """The steps of a forward pass over `tokens` tokens. A register is a width, or else a constant tensor."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self.registers: list[int | Tensor] = []
        self.steps: list[Step] = []
        self.layers: list[Attention] = []
        self._numbers: dict[float, Symbol] = {}

    def register(self, content: int | Tensor) -> int:
        """Returns its first cell."""
        self.registers.append(content)
        return len(self.registers) - 1 << COLUMN_BITS

    def rows(self, cell: int, width: int) -> Symbol:
        """`[tokens, width]`, from `cell` on."""
        return Symbol(self, (cell + np.arange(width) << TOKEN_BITS) + np.arange(self.tokens)[:, None])

    def constant(self, value: Tensor) -> Symbol:
        """`value` is contiguous, in float32."""
        cells = self.register(value) + np.arange(value.numel()).reshape(value.shape)
        return Symbol(self, cells << TOKEN_BITS | ANY_TOKEN)

    def number(self, value: float) -> Symbol:
        if value not in self._numbers:
            self._numbers[value] = self.constant(torch.tensor(value, dtype=torch.float32, device="cpu"))
        return self._numbers[value]

    def emit(
        self, code: int, width: int, a: int, b: int | None = None, *, out: int | None = None, **fields: int
    ) -> int:
        out = self.register(width) if out is None else out
        self.steps.append(Step(code, width, out, a, a if b is None else b, fields))
        return out

    def pointwise(self, code: int, *operands: Symbol | float) -> Symbol:
        codes = np.broadcast_arrays(*((x if isinstance(x, Symbol) else self.number(x)).codes for x in operands))
        owners = np.minimum.reduce([each & ANY_TOKEN for each in codes]).ravel()
        if len(set(np.bincount(owners, minlength=self.tokens))) != 1 or owners.max() >= self.tokens:
            raise Unsupported("it does not treat its tokens alike")
        order = owners.argsort(kind="stable").reshape(self.tokens, -1)
        cells = np.stack([self.cells(each.ravel()[order]) for each in codes])
        out = self.register(order.shape[1])
        for start, stop, steps in _runs(cells):
            a, b = cells[[0, -1], start].tolist()
            self.emit(code, stop - start, a, b, out=out + start, a_step=steps[0], b_step=steps[-1])
        result = np.empty(order.size, np.int64)
        result[order] = self.rows(out, order.shape[1]).codes
        return Symbol(self, result.reshape(codes[0].shape))

    def cells(self, codes: np.ndarray) -> np.ndarray:
        """From `[tokens, width]` to the cells that each row has alike, if row `i` belongs to token `i`."""
        cells, owners = codes >> TOKEN_BITS, codes & ANY_TOKEN
        is_own = (
            len(codes) == self.tokens and ((owners == np.arange(self.tokens)[:, None]) | (owners == ANY_TOKEN)).all()
        )
        if not is_own or (cells != cells[0]).any():
            raise Unsupported("its tokens meet outside attention")
        return cells[0]


@dataclass
class Symbol:
    graph: Graph
    codes: np.ndarray

    def apply(self, code: int, *others: Symbol | float) -> Symbol:
        return self.graph.pointwise(code, self, *others)

    def __add__(self, other: Any) -> Symbol:
        return self.apply(op.ADD, other)

    def __sub__(self, other: Any) -> Symbol:
        return self.apply(op.SUBTRACT, other)

    def __mul__(self, other: Any) -> Symbol:
        return self if isinstance(other, int | float) and other == 1 else self.apply(op.MULTIPLY, other)

    def __truediv__(self, other: Any) -> Symbol:
        return self.apply(op.DIVIDE, other)

    def reciprocal(self) -> Symbol:
        return self.graph.pointwise(op.DIVIDE, 1, self)

    def first_cell(self) -> int:
        """Where each token's numbers stand side by side, after a copy if need be. The tokens' axis comes first."""
        if self.codes.size % self.graph.tokens:
            raise Unsupported("its tokens meet outside attention")
        rows = Symbol(self.graph, self.codes.reshape(self.graph.tokens, -1))
        cells = self.graph.cells(rows.codes)
        return int(cells[0]) if (np.diff(cells) == 1).all() else rows.apply(op.COPY).first_cell()

    def mean(self) -> Symbol:
        """Over the last axis, which is kept."""
        graph, width = self.graph, self.codes.shape[-1]
        groups = self.codes.reshape(-1, width)
        order = (groups[:, 0] & ANY_TOKEN).argsort(kind="stable")
        source, count = Symbol(graph, groups[order]).first_cell(), len(groups) // graph.tokens
        if count * graph.tokens != len(groups):
            raise Unsupported("its tokens meet outside attention")
        out = graph.register(count)
        for group in range(count):
            graph.emit(op.MEAN, width, source + group * width, out=out + group)
        result = np.empty(len(groups), np.int64)
        result[order] = graph.rows(out, count).codes.ravel()
        return Symbol(graph, result.reshape(*self.codes.shape[:-1], 1))


def _runs(cells: np.ndarray) -> Iterator[tuple[int, int, list[int]]]:
    """Cuts `[operands, width]` into stretches along which each operand moves by one cell, or stays."""
    moves, width, start = np.diff(cells), cells.shape[1], 0
    changes = np.append(np.flatnonzero((moves[:, 1:] != moves[:, :-1]).any(0)) + 1, width - 1)
    while start < width:
        steps = moves[:, start].tolist() if start < width - 1 else [-1]
        if set(steps) <= {0, 1}:
            stop = int(changes[np.searchsorted(changes, start, side="right")]) + 1
        else:
            stop, steps = start + 1, [0]
        yield start, stop, steps
        start = stop
