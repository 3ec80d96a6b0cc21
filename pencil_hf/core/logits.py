"""The one constraint that the rule puts on a model's choice."""

from typing import Any

import torch
from transformers import LogitsProcessor

from .rule import Markers, find_reduction


class PencilLogitsProcessor(LogitsProcessor):
    """Forbids a `[RETURN]` that would match nothing.

    `generate(..., pencil=True)` applies it by default, and one passed in `logits_processor` takes the default's place.
    It also works in a loop of your own that hands it the reduced context.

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
        unmatched = [row for row, ids in enumerate(input_ids.tolist()) if not find_reduction(ids, self.markers)]
        return self.forbid(scores.clone(), unmatched)

    def forbid(self, scores: torch.Tensor, unmatched: list[int] | int) -> torch.Tensor:
        """Acts in place, for a caller that already knows in which rows of `scores` nothing matches."""
        if not self.allow_unmatched_return:
            scores[unmatched, self.markers.ret] = -torch.inf
        return scores
