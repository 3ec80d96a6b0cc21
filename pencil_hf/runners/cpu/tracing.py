"""Follows one forward pass of the model's own code, operation by operation, and writes down its graph.

A small model spends most of a pass between operations, and PyTorch's compiler takes longer than most calls last. An
operation that is not listed here, or Python that reads a token's values, raises `Unsupported`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from ..batch import Attention
from ..packed import PackedRunner, Unsupported
from . import instructions as op
from .simd import LANES
from .symbols import Graph, Symbol

TOKENS = 5
FLOATS = (torch.float32, torch.bfloat16)
COPIES = {"cat", "stack", "clone", "repeat", "flip", "roll"}


class Derivation(NamedTuple):
    """How a constant came from the weights, so that it can follow them when they change in place."""

    function: Any
    args: Any
    kwargs: Any
    results: list[Tensor]

    def repeat(self) -> None:
        for old, new in zip(self.results, tree_leaves(self.function(*self.args, **self.kwargs)), strict=True):
            old.copy_(new)


class Trace(NamedTuple):
    graph: Graph
    logits: int  # their first cell. The first two registers hold the ids and the positions.
    vocabulary: int
    derivations: list[Derivation]


# Outside inference mode, composite operations such as `linear` arrive as their parts.
@torch.inference_mode(False)
@torch.no_grad()
def trace(runner: PackedRunner) -> Trace:
    tracer, ids, positions = (
        _Tracer(runner.model),
        torch.arange(TOKENS, device="cpu"),
        torch.arange(TOKENS, device="cpu"),
    )
    for tensor in (ids, positions):
        tracer.bind(tensor, tracer.graph.rows(tracer.graph.register(1), 1))
    with tracer:
        logits = runner.forward(ids, positions, None, tracer.attend)
    return Trace(tracer.graph, tracer.symbol(logits).first_cell(), logits.shape[1], tracer.derivations)


def _tanh(x: Symbol) -> Symbol:
    return (x * 2).apply(op.SIGMOID) * 2 - 1


def _gelu(x: Symbol, approximate: str = "none") -> Symbol:
    if approximate == "tanh":
        return x * ((x * x * 0.044715 + 1) * x * (2 * math.sqrt(2 / math.pi))).apply(op.SIGMOID)
    return x * ((x * math.sqrt(0.5)).apply(op.ERF) * 0.5 + 0.5)


def _power(x: Symbol, exponent: Any) -> Symbol:
    if isinstance(exponent, Symbol) or exponent not in (-0.5, 2, 3):
        raise Unsupported("it takes an unusual power")
    return x.apply(op.SQRT).reciprocal() if exponent < 0 else x * x if exponent == 2 else x * x * x


def _mean(x: Symbol, dims: list[int], keepdim: bool = False) -> Symbol:
    if not keepdim or [dim % x.codes.ndim for dim in dims] != [x.codes.ndim - 1]:
        raise Unsupported("it takes a mean across tokens")
    return x.mean()


def _layer_norm(x: Symbol, shape: list[int], weight: Symbol | None, bias: Symbol | None, eps: float) -> Symbol:
    centred = x - _mean(x, list(range(-len(shape), 0)), keepdim=True)
    scaled = centred * _power((centred * centred).mean() + eps, -0.5) * (1 if weight is None else weight)
    return scaled if bias is None else scaled + bias


def _outer_product(a: Symbol, b: Symbol) -> Symbol:
    if a.codes.shape[-1] != 1:
        raise Unsupported("it multiplies tokens by tokens")
    return a * b


LOWERINGS: dict[str, Callable[..., Symbol]] = {
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "neg": lambda x: x * -1,
    "pow": _power,
    "rsqrt": lambda x: _power(x, -0.5),
    "sqrt": lambda x: x.apply(op.SQRT),
    "cos": lambda x: x.apply(op.COS),
    "sin": lambda x: x.apply(op.SIN),
    "relu": lambda x: x.apply(op.MAXIMUM, 0),
    "sigmoid": lambda x: x.apply(op.SIGMOID),
    "silu": lambda x: x * x.apply(op.SIGMOID),
    "tanh": _tanh,
    "gelu": _gelu,
    "mean": _mean,
    "native_layer_norm": _layer_norm,
    "bmm": _outer_product,  # of rotary frequencies and positions
}


class _Tracer(TorchDispatchMode):
    """Keeps a shadow of codes beside the storage of each tensor that depends on the tokens."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.graph = Graph(TOKENS)
        self.shadows = WeakIdKeyDictionary()
        self.derivations: list[Derivation] = []
        self.rounded: dict[tuple[int, int], int] = {}
        weights = [*model.parameters(), *model.buffers()]
        self.derived = WeakIdKeyDictionary({weight.untyped_storage(): True for weight in weights})
        self.room = sum(weight.nbytes for weight in weights) + (1 << 20)  # for constants

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if not any(each.untyped_storage() in self.shadows for each in tensors):
            return self.derive(func, args, kwargs, tensors)
        result = func(*args, **kwargs)
        first = result[0] if isinstance(result, tuple | list) else result
        if not isinstance(first, Tensor):
            raise Unsupported("its Python reads the tokens' values")
        is_mutation = func._schema.is_mutable
        if is_mutation and first.untyped_storage() not in self.shadows:
            raise Unsupported("it keeps a state")
        if is_mutation or first.untyped_storage() not in self.shadows:  # and not a view
            self.bind(first, self.lower(func, name.removesuffix("_"), args, kwargs, first))
        return result

    def lower(self, func: Any, name: str, args: Any, kwargs: Any, result: Tensor) -> Symbol:
        if name in ("_to_copy", "copy") and (result.dtype in FLOATS or result.dtype == args[name == "copy"].dtype):
            return Symbol(self.graph, np.broadcast_to(self.symbol(args[name == "copy"]).codes, result.shape))
        if name in COPIES:
            codes = tree_map_only(Tensor, lambda each: torch.tensor(self.symbol(each).codes), args)
            return Symbol(self.graph, func(*codes, **kwargs).numpy())
        if name == "embedding":
            return self.embed(*args[:2])
        if name == "mm" or (name == "addmm" and not kwargs):
            product = self.multiply(*args[-2:])
            return product if name == "mm" else product + self.symbol(args[0])
        # Ids and positions are held as float32, in which only sums of integers stay exact.
        if name not in LOWERINGS or "rounding_mode" in kwargs or not (result.dtype in FLOATS or name in ("add", "sub")):
            raise Unsupported(f"it uses {name}")
        return LOWERINGS[name](*tree_map_only(Tensor, self.symbol, args), **kwargs)

    def derive(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        """Runs an operation on constants."""
        result = func(*args, **kwargs)
        if any(each.untyped_storage() in self.derived for each in tensors):
            results = tree_leaves(result)
            if not all(isinstance(each, Tensor) for each in results):
                raise Unsupported("its Python reads the weights' values")
            if func._schema.is_mutable and results[0].untyped_storage() not in self.derived:
                raise Unsupported("it writes its weights into a tensor")
            if func._schema.is_mutable or results[0].untyped_storage() not in self.derived:
                self.derivations.append(Derivation(func, args, kwargs, results))
                self.derived.update({each.untyped_storage(): True for each in results})
                self.room -= sum(each.nbytes for each in results)
            if self.room < 0:
                raise Unsupported("it derives more from its weights than they hold")
        return result

    def symbol(self, tensor: Tensor) -> Symbol:
        if tensor.untyped_storage() in self.shadows:
            return Symbol(self.graph, self.shadow(tensor))
        if tensor.dtype != torch.float32 or not tensor.is_contiguous():
            settings = {"dtype": torch.float32, "memory_format": torch.contiguous_format}
            tensor = self.derive(torch.ops.aten._to_copy.default, (tensor.detach(),), settings, [tensor])
        return self.graph.constant(tensor.detach())

    def shadow(self, tensor: Tensor) -> np.ndarray:
        codes = self.shadows[tensor.untyped_storage()][tensor.storage_offset() :]
        return np.lib.stride_tricks.as_strided(codes, tensor.shape, [8 * stride for stride in tensor.stride()])

    def bind(self, tensor: Tensor, symbol: Symbol) -> None:
        storage = tensor.untyped_storage()
        if storage not in self.shadows:
            self.shadows[storage] = np.zeros(storage.nbytes() // tensor.itemsize, np.int64)
        self.shadow(tensor)[...] = symbol.codes.reshape(tensor.shape)

    def weights(self, matrix: Tensor) -> tuple[int, dict[str, int]]:
        """A matrix with contiguous rows, which the kernels read where it is."""
        if matrix.untyped_storage() in self.shadows or matrix.dtype not in FLOATS or matrix.stride(1) != 1:
            raise Unsupported("a product's weights are not a plain matrix")
        fields = {"b_stride": matrix.stride(0) * matrix.itemsize, "is_half": matrix.dtype == torch.bfloat16}
        return self.graph.register(matrix.detach()), fields

    def embed(self, table: Tensor, indices: Tensor) -> Symbol:
        if indices.numel() != TOKENS:
            raise Unsupported("it looks up several embeddings for a token")
        (cell, fields), (rows, width) = self.weights(table), table.shape
        out = self.graph.emit(op.EMBED, width, self.symbol(indices).first_cell(), cell, depth=rows, **fields)
        return self.graph.rows(out, width)

    def multiply(self, x: Tensor, weight: Tensor) -> Symbol:
        (depth, width), is_dot = weight.shape, weight.stride(0) == 1
        if len(x) != TOKENS or width < (4 if is_dot else LANES):
            raise Unsupported("a product has an unusual shape")
        (cell, fields), source = self.weights(weight.T if is_dot else weight), self.symbol(x).first_cell()
        if is_dot and fields["is_half"]:
            if (key := (source, depth)) not in self.rounded:
                self.rounded[key] = self.graph.emit(op.ROUND, depth, source)
            source = self.rounded[key]
        out = self.graph.emit(op.DOT if is_dot else op.OUTER, width, source, cell, depth=depth, **fields)
        return self.graph.rows(out, width)

    def attend(self, layer: int, shape: Attention, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        with _disable_current_modes():
            graph, width = self.graph, shape.heads * shape.value_size
            queries, keys, values = (self.symbol(each).first_cell() for each in (query, key, value))
            graph.layers.append(shape)
            graph.emit(op.STORE, 0, keys, values, out=keys, layer=layer)
            result = query.new_zeros(TOKENS, shape.heads, shape.value_size)
            self.bind(result, graph.rows(graph.emit(op.ATTEND, width, queries, layer=layer), width))
            return result
