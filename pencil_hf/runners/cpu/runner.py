"""The runner for a CPU: paged attention in Numba, and where it can be had, the whole pass as one compiled program."""

import logging
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..batch import Attention, Batch, Chunk
from ..kv_cache import BLOCK_SIZE, KVCache
from ..packed import Attend, PackedRunner, Unsupported
from . import instructions as op
from .guard import Guard
from .interpreter import execute
from .program import Program, Workspace
from .simd import LANES
from .tracing import trace

logger = logging.getLogger(__name__)

SMALL_MODEL_BYTES = 8 << 20
# As the proposer reads them. A large model reads a pass's first tokens while it waits for its weights.
SMALL_COSTS, LARGE_COSTS, FORWARD_COSTS = (12.0, 4.0, 0.0), (2.0, 0.0, 24.0), (48.0, 1.0, 0.0)
# How far a program's logits may be from the model's own on the trial, relative to their size.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.1}


class Compiled:
    """A model's program, or `None` if it can have none, for as long as the guard holds. A copy starts anew."""

    guard: Guard | None = None
    program: Program | None = None

    def __reduce__(self) -> Any:
        return Compiled, ()


class CpuRunner(PackedRunner):
    """Runs the compiled program while the model is all stock code, and its `forward` whenever it is not."""

    max_batch_tokens = 384
    max_prefill_tokens = 256
    costs = FORWARD_COSTS

    def __init__(self, model: Any, cache: KVCache) -> None:
        self.compiled = vars(model).setdefault("pencil_compiled", Compiled())
        self.workspace: Workspace | None = None
        self.layers, self.layers_hold = np.zeros(0, op.LAYER), 0
        super().__init__(model, cache)
        is_small = sum(weight.nbytes for weight in model.parameters()) < SMALL_MODEL_BYTES
        self.program_costs = SMALL_COSTS if is_small else LARGE_COSTS

    def refresh(self) -> None:
        super().refresh()
        if self.is_packed is not False and (program := self._program()):
            program.refresh()

    def run(self, chunks: list[Chunk]) -> Tensor:
        # A model that lost its program, or has none, tries again with the next request and not with every pass.
        guard, program = self.compiled.guard, self.compiled.program
        if program and guard and not guard.still_holds():
            program = self._program()
        if self.is_packed is False or not program:
            self.costs = FORWARD_COSTS
            return super().run(chunks)
        self.costs, self.is_packed = self.program_costs, True
        return self._run_program(program, Batch.of(chunks))

    def attention(self, batch: Batch) -> Attend:
        return partial(self._attend, batch)

    def _attend(self, batch: Batch, layer: int, shape: Attention, *states: Tensor) -> Tensor:
        query, key, value = (each.float().contiguous() for each in states)
        out = query.new_empty(len(query), shape.heads, shape.value_size)
        steps = np.zeros(2, op.INSTRUCTION)
        steps["op"] = op.STORE, op.ATTEND
        for step, name, tensor in ((0, "a", key), (0, "b", value), (1, "a", query), (1, "out", out)):
            steps[name][step], steps[f"{name}_stride"][step] = tensor.data_ptr(), tensor[0].nbytes
        work = query[0].numel() * (sum(batch.positions) + len(query))
        execute(steps, np.array([self._layer(layer, shape)], op.LAYER), batch, work)
        return out.to(states[0].dtype)

    def _layer(self, index: int, shape: Attention) -> tuple[Any, ...]:
        padded = -(-shape.value_size // LANES) * LANES
        blocks = (shape.key_heads, shape.key_size, BLOCK_SIZE), (shape.key_heads, BLOCK_SIZE, padded)
        keys, values = self.cache.layer(index, blocks, torch.empty(0, dtype=self.dtype, device="cpu"))
        return (
            keys.data_ptr(),
            values.data_ptr(),
            keys.itemsize == 2,
            shape.window or 0,
            *shape[:4],
            padded,
            shape.scale,
        )

    def _run_program(self, program: Program, batch: Batch) -> Tensor:
        space = self.workspace
        if space is None or space.program is not program or space.capacity < len(batch.tokens):
            space = self.workspace = Workspace(program, max(len(batch.tokens), 64) * 3 // 2)
            self.layers_hold = 0
        if self.layers_hold != self.cache.num_blocks:  # The pools move when they grow.
            self.layers = np.array([self._layer(*each) for each in enumerate(program.trace.graph.layers)], op.LAYER)
            self.layers_hold = self.cache.num_blocks
        return space.run(batch, self.layers)

    def _program(self) -> Program | None:
        compiled = self.compiled
        if compiled.guard is None or not compiled.guard.holds():
            compiled.program = self._compile() if Guard(self.model).is_stock else None
            compiled.guard = Guard(self.model)  # A model may set attributes on its first pass.
        return compiled.program

    def _compile(self) -> Program | None:
        """The program must also repeat `forward` on other numbers of tokens than it was traced with."""
        cache, self.cache = self.cache, KVCache(self.model)
        self.cache.num_blocks = 2
        try:
            batches = (
                Batch([2, 1, 0, 3, 1, 2, 0], [0, 1, 2, 0, 1, 2, 3], [1, 2, 6], *_TWO_SEQUENCES),
                Batch([3], [3], [0], np.array([[0, 1, 3, 0, 1]]), np.array([0])),
            )
            expected = torch.cat([self.run_batch(each) for each in batches]).float()
            program = Program(trace(self))
            logits = torch.cat([self._run_program(program, each).clone() for each in batches])
            if not (logits - expected).norm() <= TOLERANCE[self.dtype] * expected.norm():
                raise Unsupported("its program gives other logits")
        except Exception as cause:  # whatever it was, `forward` can still run the model
            logger.info("The model is not compiled: %s.", cause)
            return None
        finally:
            self.cache, self.workspace = cache, None
        return program


_TWO_SEQUENCES = np.array([[0, 3, 0, 0, 2], [3, 4, 0, 1, 1]]), np.array([0, 1])
