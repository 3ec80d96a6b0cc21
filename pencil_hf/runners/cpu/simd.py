"""A vector of floats for Numba, raw memory access, and atomics. LLVM maps them to the processor at hand."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils, config
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
LANES = 16 if "+avx512f" in FEATURES else 8

I16, I32, I64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
FLOATS, INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(I32, LANES)


class Vector(types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


vector = Vector()


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Calls one of LLVM's own functions."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def at(builder: Any, address: Any, kind: Any) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def broadcast(builder: Any, scalar: Any, lanes: int = LANES) -> Any:
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(I32, lanes)(None))


def first_lanes(builder: Any, count: Any, lanes: int = LANES) -> Any:
    numbers = ir.VectorType(I32, lanes)(list(range(lanes)))
    return builder.icmp_signed("<", numbers, broadcast(builder, builder.trunc(count, I32), lanes))


def load_first(builder: Any, address: Any, count: Any, kind: Any, name: str) -> Any:
    """The first `count` lanes from memory, and zeros."""
    mask = first_lanes(builder, count, kind.count)
    return call(builder, f"llvm.masked.load.{name}.p0", kind, at(builder, address, kind), I32(1), mask, kind(None))


def primitive(result: Any, *parameters: Any) -> Callable[[Any], Any]:
    """Makes a function of an LLVM builder and values callable from Numba. A number may stand for a vector."""

    def define(emit: Any) -> Any:
        def typer(context: Any, *given: Any) -> Any:
            def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
                values = zip(cgutils.unpack_tuple(builder, arguments[0]), signature.args[0], parameters, strict=True)
                value = emit(builder, *(_cast(context, builder, *each) for each in values))
                return context.get_dummy_value() if result is types.void else value

            return result(types.StarArgTuple.from_types(given)), lower

        typer.__name__ = emit.__name__
        return intrinsic(typer)

    return define


def _cast(context: Any, builder: Any, value: Any, given: Any, wanted: Any) -> Any:
    if wanted is vector and not isinstance(given, Vector):
        return broadcast(builder, context.cast(builder, value, given, types.float32))
    return context.cast(builder, value, given, wanted)


def _define_operator(function: Any, instruction: str) -> None:
    type_callable(function)(lambda _: lambda a, b: vector if vector in (a, b) else None)

    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = (_cast(context, builder, *each, vector) for each in zip(arguments, signature.args, strict=True))
        return getattr(builder, instruction)(*values, flags=["contract"])

    for kinds in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *kinds)(lower)


for _pair in {operator.add: "fadd", operator.sub: "fsub", operator.mul: "fmul", operator.truediv: "fdiv"}.items():
    _define_operator(*_pair)


def _lanewise(name: str, arity: int = 1) -> Any:
    emit = lambda builder, *values: call(builder, f"llvm.{name}.v{LANES}f32", FLOATS, *values)  # noqa: E731
    return primitive(vector, *[vector] * arity)(emit)


def _pointer_to(kind: Any, element: Any) -> Any:
    return primitive(types.CPointer(kind), types.int64)(lambda builder, address: at(builder, address, element))


sqrt, cos, sin, rint, copysign = *map(_lanewise, ("sqrt", "cos", "sin", "rint")), _lanewise("copysign", 2)
floats = _pointer_to(types.float32, ir.FloatType())
words = _pointer_to(types.uint32, I32)
halves = _pointer_to(types.uint16, I16)


@primitive(vector, vector)
def splat(builder: Any, value: Any) -> Any:
    return value


@primitive(vector, vector, vector)
def maximum(builder: Any, bound: Any, value: Any) -> Any:
    """A NaN in `value` stays."""
    return builder.select(builder.fcmp_ordered(">", bound, value), bound, value)


@primitive(vector, vector)
def power_of_two(builder: Any, whole: Any) -> Any:
    exponents = builder.add(builder.fptosi(whole, INTS), INTS([127] * LANES))
    return builder.bitcast(builder.shl(exponents, INTS([23] * LANES)), FLOATS)


@primitive(types.float32, vector)
def total(builder: Any, value: Any) -> Any:
    return _reduce(builder, value, builder.fadd)


@primitive(types.float32, vector)
def largest(builder: Any, value: Any) -> Any:
    return _reduce(builder, value, lambda a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


def _reduce(builder: Any, value: Any, combine: Any) -> Any:
    for shift in (1 << bit for bit in range(LANES.bit_length() - 1)):
        value = combine(value, builder.shuffle_vector(value, value, INTS([lane ^ shift for lane in range(LANES)])))
    return builder.extract_element(value, I32(0))


@primitive(vector, vector, types.int64, vector)
def keep_first(builder: Any, value: Any, count: Any, filler: Any) -> Any:
    return builder.select(first_lanes(builder, count), value, filler)


@primitive(vector, types.int64)
def load(builder: Any, address: Any) -> Any:
    return builder.load(at(builder, address, FLOATS), align=4)


@primitive(vector, types.int64, types.int64)
def load_part(builder: Any, address: Any, count: Any) -> Any:
    return load_first(builder, address, count, FLOATS, f"v{LANES}f32")


@primitive(types.void, types.int64, vector)
def store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, at(builder, address, FLOATS), align=4)


@primitive(types.void, types.int64, vector, types.int64)
def store_part(builder: Any, address: Any, value: Any, count: Any) -> None:
    name, pointer = f"llvm.masked.store.v{LANES}f32.p0", at(builder, address, FLOATS)
    call(builder, name, ir.VoidType(), value, pointer, I32(1), first_lanes(builder, count))


@primitive(types.int64, types.int64)
def increment(builder: Any, address: Any) -> Any:
    """Atomically; returns what was there."""
    return builder.atomic_rmw("add", at(builder, address, I64), I64(1), "acq_rel")


@primitive(types.int64, types.int64)
def peek(builder: Any, address: Any) -> Any:
    return builder.load_atomic(at(builder, address, I64), "acquire", 8)
