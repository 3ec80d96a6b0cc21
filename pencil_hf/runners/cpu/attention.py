"""Attention of every sequence's new tokens over its own blocks of the paged cache. `Batch` describes `chunks`."""

from typing import Any

import numpy as np

from ..kv_cache import BLOCK_SIZE
from .rowwise import exp, kernel, to_bfloat16
from .simd import LANES, floats, halves, keep_first, largest, load, maximum, splat, store, total, words
from .tiles import BYTES, OUTER_ROWS, OUTER_VECTORS, outer_tile


@kernel
def multiply_rows(
    rows: int, width: int, is_half: int, accumulate: int, depth: int, upcoming: int, matrices: Any
) -> None:
    """`outer_tile` for any width of at least a vector. Unless it is a whole number of them, tiles overlap."""
    out, out_stride, x, x_stride, w, w_stride = matrices
    column = 0
    while column < width:
        column = min(column, width - LANES)
        vectors = OUTER_VECTORS if width - column >= OUTER_VECTORS * LANES else min((width - column) // LANES, 2)
        weights = w + (4 * column >> is_half)
        outer_tile(
            rows,
            vectors,
            is_half,
            accumulate,
            depth,
            upcoming,
            out + 4 * column,
            out_stride,
            x,
            x_stride,
            weights,
            w_stride,
        )
        column += vectors * LANES


@kernel
def _block(layer: Any, block: int, head: int, is_values: bool) -> int:
    """The address of one head's keys or values in a block."""
    pool, size = (layer.values, layer.padded_size) if is_values else (layer.keys, layer.key_size)
    return pool + (block * layer.key_heads + head) * (4 * BLOCK_SIZE * size >> layer.is_half)


@kernel
def store_keys(step: Any, layer: Any, chunks: Any, blocks: Any, part: int, parts: int) -> None:
    """Writes the pass's keys (`step.a`) and values (`step.b`) to the cache."""
    count, item = len(chunks) * layer.key_heads, 4 >> layer.is_half
    for task in range(count * part // parts, count * (part + 1) // parts):
        chunk, head = divmod(task, layer.key_heads)
        for offset in range(chunks[chunk, 1]):
            token, (block, slot) = chunks[chunk, 0] + offset, divmod(chunks[chunk, 2] + offset, BLOCK_SIZE)
            number = blocks[chunks[chunk, 3] + block]
            key = words(step.a + token * step.a_stride + 4 * head * layer.key_size)
            value = words(step.b + token * step.b_stride + 4 * head * layer.value_size)
            keys = _block(layer, number, head, np.bool_(False)) + slot * item
            values = _block(layer, number, head, np.bool_(True)) + slot * layer.padded_size * item
            for source, target, size, stride in (
                (key, keys, layer.key_size, BLOCK_SIZE),
                (value, values, layer.value_size, 1),
            ):
                for index in range(size):
                    if layer.is_half:
                        halves(target)[index * stride] = to_bfloat16(source[index])
                    else:
                        words(target)[index * stride] = source[index]


@kernel
def softmax(scores: int, first: int, stop: int, end: int) -> float:
    """Replaces `scores[first:stop]` by their exponentials, and the others up to `end` by 0. Returns the sum."""
    for index in range(first // BLOCK_SIZE * BLOCK_SIZE, first):
        floats(scores)[index] = -np.inf
    start, last = first // LANES * LANES, (stop - 1) // LANES * LANES
    store(scores + 4 * last, keep_first(load(scores + 4 * last), stop - last, -np.inf))
    tops, sums = splat(-np.inf), splat(0)
    for address in range(scores + 4 * start, scores + 4 * stop, BYTES):
        tops = maximum(tops, load(address))
    top = largest(tops)
    for address in range(scores + 4 * start, scores + 4 * stop, BYTES):
        weights = exp(load(address) - top)
        store(address, weights)
        sums = sums + weights
    for index in range(start):
        floats(scores)[index] = 0
    for index in range(last + LANES, end, LANES):
        store(scores + 4 * index, 0)
    return total(sums)


@kernel
def attend(step: Any, layer: Any, chunks: Any, blocks: Any, scratch: int, part: int, parts: int) -> None:
    """From queries (`step.a`) to their results. The heads that share a key head are more queries of that one."""
    group, item, window = layer.heads // layer.key_heads, 4 >> layer.is_half, layer.window or 1 << 40
    queries, results = scratch, scratch + 4 * OUTER_ROWS * ((layer.key_size + LANES - 1) // LANES * LANES)
    sums = results + 4 * OUTER_ROWS * layer.padded_size
    scores = sums + BYTES
    # Each thread takes a stretch of the tasks, by their cost, and so meets the same keys in pass after pass.
    work = done = 0
    for chunk in range(len(chunks)):
        work += layer.heads * chunks[chunk, 1] * min(chunks[chunk, 2] + chunks[chunk, 1], window)
    for chunk in range(len(chunks)):
        first_token, count, start, table = chunks[chunk, 0], chunks[chunk, 1], chunks[chunk, 2], chunks[chunk, 3]
        tiles = -(-count * group // OUTER_ROWS)
        for task in range(layer.key_heads * tiles):
            head, tile = divmod(task, tiles)
            first_row = count * group * tile // tiles
            rows = count * group * (tile + 1) // tiles - first_row
            cost = rows * min(start + count, window)
            done += cost
            if (done - cost // 2 - 1) * parts // work != part:
                continue
            for row in range(rows):
                offset, member = divmod(first_row + row, group)
                query = floats(step.a + (first_token + offset) * step.a_stride)
                for index in range(layer.key_size):
                    value = query[(head * group + member) * layer.key_size + index]
                    floats(queries)[row * layer.key_size + index] = value * np.float32(layer.scale)
            # Positions count from the first block that any of these queries sees.
            skipped = max(start + first_row // group + 1 - window, 0) // BLOCK_SIZE
            base = start - skipped * BLOCK_SIZE
            end = base + (first_row + rows - 1) // group + 1
            stride = 4 * (-(-end // BLOCK_SIZE) * BLOCK_SIZE + LANES)
            own, last = table + skipped, (end - 1) // BLOCK_SIZE
            # While a block of keys is read, the next is fetched; after the last, the first block of values.
            for block in range(last + 1):
                keys = _block(layer, blocks[own + block], head, np.bool_(False))
                following = _block(layer, blocks[own + (block + 1) % (last + 1)], head, block == last)
                key = block * BLOCK_SIZE
                matrices = scores + 4 * key, stride, queries, 4 * layer.key_size, keys, BLOCK_SIZE * item
                width = min(end - key + LANES - 1 & -LANES, BLOCK_SIZE)
                multiply_rows(rows, width, layer.is_half, np.int64(0), layer.key_size, following - keys, matrices)
            for row in range(rows):
                stop = base + (first_row + row) // group + 1
                floats(sums)[row] = softmax(scores + row * stride, max(stop - window, 0), stop, end)
            for block in range(last + 1):
                values, size = _block(layer, blocks[own + block], head, np.bool_(True)), layer.padded_size
                following = _block(layer, blocks[own + (block + 1) % (last + 1)], head + (block == last), block < last)
                key = block * BLOCK_SIZE
                matrices = results, 4 * size, scores + 4 * key, stride, values, size * item
                depth = min(end - key, BLOCK_SIZE)
                multiply_rows(rows, size, layer.is_half, np.int64(key > 0), depth, following - values, matrices)
            for row in range(rows):
                offset, member = divmod(first_row + row, group)
                out, share = (
                    floats(step.out + (first_token + offset) * step.out_stride),
                    np.float32(1) / floats(sums)[row],
                )
                for index in range(layer.value_size):
                    value = floats(results)[row * layer.padded_size + index]
                    out[(head * group + member) * layer.value_size + index] = value * share
