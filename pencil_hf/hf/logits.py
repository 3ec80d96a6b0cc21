"""The one constraint that the rule puts on a model's choice, for a loop of your own."""

from typing import Any

import torch
from transformers import LogitsProcessor

from ..core.rule import Markers
from ..core.sampler import forbid
from ..core.sequence import SamplingParams, Sequence


class PencilLogitsProcessor(LogitsProcessor):
    """Forbids a `[RETURN]` that would match nothing after the tokens that it is given.

    `generate` does so itself, and takes one passed in `logits_processor` as its setting.

    Args:
        markers (`Markers` or `PreTrainedConfig`):
            The markers' ids, or the config of a model that has been through `enable_pencil`.
        allow_unmatched_return (`bool`, *optional*, defaults to `False`):
            Forbid nothing. An unmatched `[RETURN]` then stays in the context as an ordinary token.
    """

    def __init__(self, markers: Markers | Any, allow_unmatched_return: bool = False) -> None:
        self.markers = Markers(*markers) if isinstance(markers, tuple) else Markers.from_config(markers)
        self.allow_unmatched_return = allow_unmatched_return

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        params = SamplingParams(allow_unmatched_return=self.allow_unmatched_return)
        forbid(scores := scores.clone(), [(Sequence(ids, self.markers, params), []) for ids in input_ids.tolist()])
        return scores
