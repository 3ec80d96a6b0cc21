"""Shows a rotary model the distances of longer contexts than it trains on."""

from random import Random
from typing import Any

import torch
from transformers import PreTrainedModel, TrainerCallback, TrainerState

# Quicker frequencies than this tell neighbouring tokens apart, so they stay as they are.
SLOW = 0.2
LEAST = 0.8


class RandomStretch(TrainerCallback):
    """Multiplies the slow frequencies by a random factor of up to `most` during each step.

    A head can then rely on what is near and what is far, but not on how far, so it learns to look up by content.
    """

    def __init__(self, model: PreTrainedModel, most: float) -> None:
        self.rotary, self.most = model.base_model.rotary_emb, most
        self.frequencies = self.rotary.inv_freq.clone()

    def on_step_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        factor = LEAST * (self.most / LEAST) ** Random(f"stretch {args.seed} {state.global_step}").random()
        self.rotary.inv_freq.copy_(torch.where(self.frequencies < SLOW, factor, 1.0) * self.frequencies)

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self.rotary.inv_freq.copy_(self.frequencies)
