"""The engine with the quickest runner and proposer that are exact for the model."""

from importlib.util import find_spec

import torch

from ..core import engine
from ..core.internals import mask_reading_attention
from ..core.kv_cache import KVCache
from ..core.proposer import NgramProposer
from ..core.runner import ModelRunner
from .lazy_mask import is_stock_sdpa

TINY_MODEL = 1_000_000


class Engine(engine.Engine):
    __doc__ = engine.Engine.__doc__

    def make_runner(self, cache: KVCache) -> ModelRunner:
        plain, model = super().make_runner(cache), self.model
        if model.device.type != "cpu" or model.num_parameters() < TINY_MODEL:
            plain.pass_cost = 128.0  # A pass is then nearly all overhead, and longer drafts repay it.
        if type(plain) is not ModelRunner or not is_stock_sdpa(mask_reading_attention(model)):
            return plain
        # Numba and Triton are slow to import, so each waits until it is needed.
        if model.device.type == "cpu" and model.dtype in (torch.float32, torch.bfloat16):
            from .cpu.runner import CpuRunner

            return CpuRunner(model, cache)
        if model.device.type == "cuda" and model.dtype != torch.float64 and find_spec("triton"):
            from .cuda import CudaRunner

            return CudaRunner(model, cache)
        return plain

    def make_proposer(self) -> NgramProposer:
        from .voting import VotingProposer

        return VotingProposer()
