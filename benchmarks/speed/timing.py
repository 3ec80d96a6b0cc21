"""Clocks, and the most that the device can do."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import torch

REPEATS = 5
ENOUGH_SECONDS = 1.5
clock = perf_counter


class Timing(NamedTuple):
    """What one contender did. `same` counts the traces or stretches that came out as expected, and all of them."""

    tokens_per_second: float
    settings: dict[str, Any]
    same: tuple[int, int] | None = None


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return clock()


def timed[Result](run: Callable[[], Result]) -> tuple[float, Result]:
    """The seconds that `run` takes, and its result. A quick one is repeated, for the median."""
    seconds: list[float] = []
    while len(seconds) < REPEATS and sum(seconds) < ENOUGH_SECONDS:
        start = now()
        result = run()
        seconds.append(now() - start)
    return median(seconds), result


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@cache
def peak_flops(device: str, dtype: torch.dtype) -> float:
    """Operations a second in the best of several large matrix products."""
    size = 1024 if device == "cpu" else 8192
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    out = torch.empty_like(matrix)
    seconds: list[float] = []
    while len(seconds) < 2 or (len(seconds) < 20 and sum(seconds) < ENOUGH_SECONDS):
        start = now()
        torch.mm(matrix, matrix, out=out)
        seconds.append(now() - start)
    return 2 * size**3 / min(seconds)


def quickest_dtype(device: str) -> torch.dtype:
    """bfloat16 where the device has instructions for it, else float32."""
    return max((torch.float32, torch.bfloat16), key=lambda dtype: peak_flops(device, dtype))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
