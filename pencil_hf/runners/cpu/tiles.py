"""The innermost loops of a matrix product, with every sum in a register.

They read weights where PyTorch keeps them, in float32 or bfloat16, so nothing is copied and nothing goes stale. A
token's sums are formed in one order whatever else is in the pass, so batching and drafts cannot change them.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from .simd import FEATURES, FLOATS, I16, I32, I64, INTS, LANES, at, broadcast, call, load_first, primitive

OUTER_ROWS, OUTER_VECTORS = 6, LANES // 4
DOT_ROWS, DOT_COLUMNS = 4, LANES // 4
HAS_BFLOAT16 = "+avx512bf16" in FEATURES
BYTES = 4 * LANES  # in a vector
CACHE_LINE = 64


class _Bfloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


PAIRS = ir.VectorType(_Bfloat(), 2 * LANES)


@primitive(types.void, *[types.int64] * 12)
def outer_tile(
    builder: Any, rows: Any, vectors: Any, is_half: Any, accumulate: Any, depth: Any, upcoming: Any, *matrices: Any
) -> None:
    """`out[rows, vectors * LANES] (+)= x[rows, depth] @ w[depth, vectors * LANES]`, for 1, 2 or 4 vectors.

    `matrices` are the address and the row stride, in bytes, of `out`, `x` and `w`. Meanwhile it prefetches the
    weights that lie `upcoming` bytes further on.
    """
    out, x, w = _rows_of(builder, matrices)

    def emit(rows: int, vectors: int, is_half: int) -> None:
        places = [at(builder, out(row, BYTES * v), FLOATS) for row in range(rows) for v in range(vectors)]
        sums = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in places]
        with builder.if_then(builder.trunc(accumulate, ir.IntType(1))):
            for place, each in zip(places, sums, strict=True):
                builder.store(builder.load(place, align=4), each)
        with cgutils.for_range(builder, depth) as loop:
            for offset in range(0, BYTES * vectors >> is_half, CACHE_LINE):
                _prefetch(builder, w(loop.index, offset), upcoming)
            weights = [_load_weights(builder, w(loop.index, BYTES * v >> is_half), is_half) for v in range(vectors)]
            for row in range(rows):
                address = x(row, builder.shl(loop.index, I64(2)))
                value = broadcast(builder, builder.load(at(builder, address, ir.FloatType())))
                for weight, each in zip(weights, sums[row * vectors :], strict=False):
                    builder.store(_multiply_add(builder, value, weight, builder.load(each)), each)
        for place, each in zip(places, sums, strict=True):
            builder.store(builder.load(each), place, align=4)

    widths = [count for count in (1, 2, 4) if count <= OUTER_VECTORS]
    _specialise(builder, emit, (rows, range(1, OUTER_ROWS + 1)), (vectors, widths), (is_half, (0, 1)))


@primitive(types.void, *[types.int64] * 10)
def dot_tile(builder: Any, rows: Any, is_half: Any, length: Any, upcoming: Any, *matrices: Any) -> None:
    """`out[rows, DOT_COLUMNS] = x[rows, :] @ w[DOT_COLUMNS, :].T`, over `length` bytes. If `is_half`, `x` is too.

    The other arguments are those of `outer_tile`.
    """
    out, x, w = _rows_of(builder, matrices)

    def emit(rows: int, is_half: int) -> None:
        sums = [cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(rows * DOT_COLUMNS)]

        def step(load: Callable[[Any], Any], offset: Any) -> None:
            weights = [load(w(column, offset)) for column in range(DOT_COLUMNS)]
            for row in range(rows):
                value = load(x(row, offset))
                for weight, each in zip(weights, sums[row * DOT_COLUMNS :], strict=False):
                    add = _dot_pairs if is_half else _multiply_add
                    builder.store(add(builder, value, weight, builder.load(each)), each)

        whole, rest = builder.and_(length, I64(-BYTES)), builder.and_(length, I64(BYTES - 1))
        with cgutils.for_range_slice(builder, I64(0), whole, I64(BYTES)) as (offset, _):
            for column in range(DOT_COLUMNS):
                _prefetch(builder, w(column, offset), upcoming)
            step(lambda address: builder.load(at(builder, address, FLOATS), align=2), offset)
        with builder.if_then(cgutils.is_not_null(builder, rest)):
            kind, count = ir.VectorType(I16, 2 * LANES), builder.lshr(rest, I64(1))
            step(lambda a: builder.bitcast(load_first(builder, a, count, kind, f"v{2 * LANES}i16"), FLOATS), whole)

        # Adds neighbouring lanes of two vectors into one, until each sum has one lane.
        folded = [builder.load(each) for each in sums] + [FLOATS(None)] * (LANES - len(sums))
        even, odd = (INTS(list(range(first, 2 * LANES, 2))) for first in (0, 1))
        while len(folded) > 1:
            pairs = zip(folded[::2], folded[1::2], strict=True)
            folded = [builder.fadd(*(builder.shuffle_vector(*pair, lanes) for lanes in (even, odd))) for pair in pairs]
        for row in range(rows):
            lanes = ir.VectorType(I32, DOT_COLUMNS)(list(range(row * DOT_COLUMNS, (row + 1) * DOT_COLUMNS)))
            values = builder.shuffle_vector(folded[0], folded[0], lanes)
            builder.store(values, at(builder, out(row, 0), values.type), align=4)

    _specialise(builder, emit, (rows, range(1, DOT_ROWS + 1)), (is_half, (0, 1)))


def _rows_of(builder: Any, matrices: tuple[Any, ...]) -> list[Callable[[Any, Any], Any]]:
    """For each address and stride, a function from a row and a byte offset to an address."""

    def of(address: Any, stride: Any) -> Callable[[Any, Any], Any]:
        def place(*indices: Any) -> Any:
            row, offset = (I64(index) if isinstance(index, int) else index for index in indices)
            return builder.add(builder.add(address, builder.mul(row, stride)), offset)

        return place

    return list(map(of, matrices[::2], matrices[1::2], strict=True))


def _specialise(builder: Any, emit: Any, *choices: tuple[Any, Any], chosen: tuple[int, ...] = ()) -> None:
    """Emits code of its own for each combination of the options of some values."""
    if not choices:
        emit(*chosen)
        return
    (value, options), end = choices[0], builder.append_basic_block()
    switch = builder.switch(value, end)
    for option in options:
        switch.add_case(I64(option), block := builder.append_basic_block())
        builder.position_at_end(block)
        _specialise(builder, emit, *choices[1:], chosen=(*chosen, option))
        builder.branch(end)
    builder.position_at_end(end)


def _prefetch(builder: Any, address: Any, distance: Any) -> None:
    ahead = at(builder, builder.add(address, distance), I32)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), ahead, I32(0), I32(2), I32(1))


def _load_weights(builder: Any, address: Any, is_half: int) -> Any:
    if not is_half:
        return builder.load(at(builder, address, FLOATS), align=4)
    bits = builder.zext(builder.load(at(builder, address, ir.VectorType(I16, LANES)), align=2), INTS)
    return builder.bitcast(builder.shl(bits, INTS([16] * LANES)), FLOATS)


def _multiply_add(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, sums)


def _dot_pairs(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    """Each lane of `a` and `b` holds two bfloat16."""
    if HAS_BFLOAT16:
        pairs = (builder.bitcast(each, PAIRS) for each in (a, b))
        return call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *pairs)
    for move, operand in ((builder.shl, 16), (builder.and_, -1 << 16)):
        halves = (move(builder.bitcast(each, INTS), INTS([operand] * LANES)) for each in (a, b))
        sums = _multiply_add(builder, *(builder.bitcast(each, FLOATS) for each in halves), sums)  # type: ignore[call-arg]
    return sums
