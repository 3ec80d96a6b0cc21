"""The tables that the compiler writes and the kernels read. Addresses and strides are in bytes."""

import numpy as np

# These take each token by itself, so that a run of them needs no barrier between threads.
COPY, ADD, SUBTRACT, MULTIPLY, DIVIDE, MAXIMUM, SQRT, SIGMOID, ERF, COS, SIN, MEAN, ROUND, EMBED = range(14)
# Each of these is a stage of its own.
OUTER, DOT, STORE, ATTEND, SELECT = range(14, 19)

INSTRUCTION = np.dtype(
    [
        (name, np.int64)
        for name in (
            *("op", "width"),  # how many numbers it writes for each token, or for a MEAN reads
            *("out", "a", "b"),  # for a product, the tokens and the weights
            *("out_stride", "a_stride", "b_stride"),  # from one token, or one row of weights, to the next
            *("a_step", "b_step"),  # 0 to use one number throughout
            *("depth", "is_half"),  # of the weights
            "layer",
        )
    ]
)
# One attention call. In a block, a head's keys are `[size, positions]` and its values `[positions, padded size]`.
LAYER = np.dtype(
    [
        *((name, np.int64) for name in ("keys", "values", "is_half", "window")),
        *((name, np.int64) for name in ("heads", "key_heads", "key_size", "value_size", "padded_size")),
        ("scale", np.float64),
    ]
)
