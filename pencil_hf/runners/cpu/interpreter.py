"""Runs a program of instructions on one pass's tokens, on several threads, without returning to Python."""

import threading
from functools import cache
from typing import Any

import numba
import numpy as np
import torch

from ..batch import Batch
from ..kv_cache import BLOCK_SIZE
from .attention import attend, multiply_rows, store_keys
from .instructions import ATTEND, DOT, OUTER, SELECT, STORE
from .rowwise import kernel, run_rowwise
from .simd import LANES, increment, peek, words
from .tiles import DOT_COLUMNS, DOT_ROWS, OUTER_ROWS, OUTER_VECTORS, dot_tile

ROW_BLOCK = 8  # Tokens go through a run of row-wise instructions this many at a time, and so stay in the first cache.
PRODUCT_BLOCK = 72  # A product takes at most this many tokens at a time.
PREFETCHED_TILES = 4
WORK_PER_THREAD = 1 << 20  # Another thread is worth its start for this many multiplications.
POOL_SIZE = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]

# Not all of Numba's thread pools can be entered twice. A pass uses all the threads anyway.
_lock = threading.Lock()


def execute(steps: np.ndarray, layers: np.ndarray, batch: Batch, work: int) -> None:
    """`work` is about how many multiplications it takes."""
    threads = min(thread_limit(), 1 + work // WORK_PER_THREAD)
    if threads == 1:
        _run(steps, layers, batch.chunks, batch.blocks, np.zeros((len(steps), 2, 8), np.int64), 0, 1)
        return
    with _lock:
        _start_threads()
        numba.set_num_threads(min(threads, POOL_SIZE))
        _run_on_threads(steps, layers, batch.chunks, batch.blocks, threads)


def thread_limit() -> int:
    return min(torch.get_num_threads(), POOL_SIZE)


@cache
def _start_threads() -> None:
    threads = torch.get_num_threads()
    numba.get_num_threads()
    torch.set_num_threads(threads)  # They may share OpenMP, whose count Numba sets as it starts.


@kernel
def _multiply(step: Any, tokens: int, part: int, parts: int) -> None:
    """Few tokens are shared out by columns, so that each thread keeps its own weights in its cache; many by rows."""
    is_dot = step.op == DOT
    columns, tile = (DOT_COLUMNS, DOT_ROWS) if is_dot else (OUTER_VECTORS * LANES, OUTER_ROWS)
    panels, blocks = -(-step.width // columns), -(-tokens // PRODUCT_BLOCK)
    tiles = -(-tokens // tile)
    for task in range(blocks * panels * part // parts, blocks * panels * (part + 1) // parts):
        block, panel = divmod(task, panels)
        # The last panel may overlap the one before.
        column = min(panel * columns, step.width - (DOT_COLUMNS if is_dot else LANES))
        for number in range(tiles * block // blocks, tiles * (block + 1) // blocks):
            first = tokens * number // tiles
            rows = tokens * (number + 1) // tiles - first
            out, x = step.out + first * step.out_stride + 4 * column, step.a + first * step.a_stride
            if is_dot:
                w, length = step.b + column * step.b_stride, 4 * step.depth >> step.is_half
                ahead = PREFETCHED_TILES * columns * step.b_stride
                dot_tile(rows, step.is_half, length, ahead, out, step.out_stride, x, step.a_stride, w, step.b_stride)
            else:
                matrices = out, step.out_stride, x, step.a_stride, step.b + (4 * column >> step.is_half), step.b_stride
                width, ahead = min(columns, step.width - column), 4 * columns >> step.is_half
                multiply_rows(rows, width, step.is_half, np.int64(0), step.depth, ahead, matrices)


@kernel
def _select(step: Any, chunks: Any) -> None:
    """Moves the tokens whose logits are wanted to the front."""
    target = 0
    for chunk in range(len(chunks)):
        stop = chunks[chunk, 0] + chunks[chunk, 1]
        for source in range(stop - chunks[chunk, 4], stop):
            for index in range(step.width if source != target else 0):
                words(step.a + target * step.a_stride)[index] = words(step.a + source * step.a_stride)[index]
            target += 1


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _run(steps: Any, layers: Any, chunks: Any, blocks: Any, counters: Any, thread: int, threads: int) -> None:
    """Each stage has a part for each thread. A thread does its own, then any that nobody has begun, then waits.

    So a thread that the system has set aside holds up no stage but the one that it is in.
    """
    tokens = wanted = room = 0
    for chunk in range(len(chunks)):
        tokens, wanted = tokens + chunks[chunk, 1], wanted + chunks[chunk, 4]
        room = max(room, chunks[chunk, 1] + chunks[chunk, 2])
    for layer in layers:
        room = max(room, layer.key_size + layer.padded_size)
    memory = np.empty(OUTER_ROWS * 2 * (room + 2 * BLOCK_SIZE), np.float32)
    scratch = np.int64(memory.ctypes.data) + 63 & -64

    first = 0
    while first < len(steps) and tokens:
        step, stop = steps[first], first + 1
        while step.op < OUTER and stop < len(steps) and steps[stop].op < OUTER:
            stop += 1
        finished = (
            np.int64(counters.ctypes.data) + 64 * (threads + 1) * first
        )  # Each counter has a cache line to itself.
        for turn in range(threads):
            part = (thread + turn) % threads
            if peek(finished + 64 * (part + 1)) or increment(finished + 64 * (part + 1)):
                continue
            if step.op < OUTER:
                end = tokens * (part + 1) // threads
                for token in range(tokens * part // threads, end, ROW_BLOCK):
                    for index in range(first, stop):
                        run_rowwise(steps[index], token, min(token + ROW_BLOCK, end))
            elif step.op == STORE:
                store_keys(step, layers[step.layer], chunks, blocks, part, threads)
            elif step.op == ATTEND:
                attend(step, layers[step.layer], chunks, blocks, scratch, part, threads)
            elif step.op != SELECT:
                _multiply(step, tokens, part, threads)
            elif part == 0:
                _select(step, chunks)
            increment(finished)
        while peek(finished) < threads:
            pass
        first, tokens = stop, wanted if step.op == SELECT else tokens
    memory[0] = 0  # keeps it alive until here


@numba.njit(cache=True, nogil=True, parallel={"prange": True, "numpy": False, "fusion": False, "comprehension": False})
def _run_on_threads(steps: Any, layers: Any, chunks: Any, blocks: Any, threads: int) -> None:
    counters = np.zeros((len(steps), threads + 1, 8), np.int64)
    for thread in numba.prange(threads):
        _run(steps, layers, chunks, blocks, counters, np.int64(thread), threads)
