"""The instructions that take each token by itself."""

from typing import Any

from numba import njit

from .instructions import ADD, COPY, COS, DIVIDE, EMBED, ERF, MAXIMUM, MEAN, MULTIPLY, ROUND, SIGMOID, SQRT, SUBTRACT
from .simd import (
    LANES,
    copysign,
    cos,
    floats,
    halves,
    load,
    load_part,
    maximum,
    power_of_two,
    rint,
    sin,
    splat,
    sqrt,
    store,
    store_part,
    total,
    words,
)

# Called from other kernels only, on memory that the caller keeps alive.
kernel = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy", _nrt=False)


@kernel
def exp(x: Any) -> Any:
    """For `x` up to 88. Below about -56 it gives 0, and not the tiny numbers on which processors are slow."""
    x = maximum(-88, x)
    whole = rint(x * 1.442695041)
    r = x - whole * 0.693359375 + whole * 2.12194440e-4
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    # 2^-127 is spelled as 0.
    return series * power_of_two(maximum(-127, whole - maximum(0, -80 - whole) * 64))


@kernel
def to_bfloat16(bits: int) -> int:
    """Rounds a float32 to the nearest, and ties to even."""
    return bits + 0x7FFF + (bits >> 16 & 1) >> 16


@kernel
def apply(op: int, a: Any, b: Any) -> Any:
    if op == MULTIPLY:
        return a * b
    if op == ADD:
        return a + b
    if op == SUBTRACT:
        return a - b
    if op == COPY:
        return a
    if op == MAXIMUM:
        return maximum(b, a)
    if op == DIVIDE:
        return a / b
    if op == SQRT:
        return sqrt(a)
    if op == SIGMOID:
        return 1 / (1 + exp(0 - maximum(-80, a)))
    if op == ERF:  # Abramowitz and Stegun's 7.1.26, good to 1.5e-7
        t = 1 / (1 + 0.3275911 * copysign(a, 1))
        series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
        return copysign(1 - series * exp(0 - a * a), a)
    return cos(a) if op == COS else sin(a)


@kernel
def run_rowwise(step: Any, first: int, stop: int) -> None:
    op, width, a_step, b_step = step.op, step.width, step.a_step, step.b_step
    whole = width & -LANES
    for token in range(first, stop):
        out, a, b = step.out + token * step.out_stride, step.a + token * step.a_stride, step.b + token * step.b_stride
        if op == MEAN:
            sums = load_part(a + 4 * whole, width - whole)
            for index in range(0, whole, LANES):
                sums = sums + load(a + 4 * index)
            floats(out)[0] = total(sums) / width
        elif op == ROUND:
            for index in range(width):
                halves(out)[index] = to_bfloat16(words(a)[index])
        elif op == EMBED:
            row = step.b + min(max(int(floats(a)[0]), 0), step.depth - 1) * step.b_stride
            for index in range(width):
                words(out)[index] = halves(row)[index] << 16 if step.is_half else words(row)[index]
        else:
            x, y = splat(floats(a)[0]), splat(floats(b)[0])
            for at in range(0, 4 * whole, 4 * LANES):
                store(out + at, apply(op, load(a + at) if a_step else x, load(b + at) if b_step else y))
            if whole < width:
                at, rest = 4 * whole, width - whole
                x = load_part(a + at, rest) if a_step else x
                y = load_part(b + at, rest) if b_step else y
                store_part(out + at, apply(op, x, y), rest)
