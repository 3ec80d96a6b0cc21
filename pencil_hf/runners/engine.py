"""The engine with the quickest runner, proposer and scheduler that are exact for the model."""

from importlib.util import find_spec

import torch

from ..core import engine
from ..core.architecture import rope_length
from ..core.internals import mask_reading_attention
from ..core.kv_cache import KVCache
from ..core.proposer import Proposer
from ..core.runner import ModelRunner
from ..core.sequential_runner import SequentialRunner
from .lazy_mask import is_stock_sdpa
from .scheduler import Scheduler
from .snapshots import SnapshotRunner


class Engine(engine.Engine):
    __doc__ = engine.Engine.__doc__
    scheduler_class = Scheduler

    def make_runner(self, cache: KVCache) -> ModelRunner:
        plain, model = super().make_runner(cache), self.model
        if isinstance(plain, SequentialRunner):
            return plain if rope_length(model.config) else SnapshotRunner(model, cache)
        # Numba and Triton are slow to import, so each waits until it is needed.
        if is_stock_sdpa(mask_reading_attention(model)):
            if model.device.type == "cpu" and model.dtype in (torch.float32, torch.bfloat16):
                from .cpu.runner import CpuRunner

                return CpuRunner(model, cache)
            if model.device.type == "cuda" and model.dtype != torch.float64 and find_spec("triton"):
                from .cuda import CudaRunner

                return CudaRunner(model, cache)
        return plain

    def make_proposer(self) -> Proposer:
        from .voting import VotingProposer

        return VotingProposer(self.runner)
