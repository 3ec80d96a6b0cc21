"""What `generate(..., pencil=True)` returns."""

import warnings
from collections import Counter
from dataclasses import dataclass

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers.utils import ModelOutput

from .row import Row

UNFINISHED = {
    "budget": "used up max_new_tokens, which counts erased tokens too",
    "context": "outgrew the model's context",
    "empty": "erased the whole context",
}


@dataclass
class PencilOutput(ModelOutput):
    """The result of `generate(..., pencil=True, return_dict_in_generate=True)`. Every list has one entry a row.

    Args:
        sequences (`torch.LongTensor` of shape `(rows, length)`):
            The prompt as given, then the generated tokens that survive, then padding.
        generated_tokens (`list[int]`):
            Tokens generated, erased ones included.
        peak_context (`list[int]`):
            The longest context, counting the prompt and each `[RETURN]` just before it erases.
        reductions (`list[int]`):
            How often the rule erased a thought.
        stop_reasons (`list[str]`):
            `"end"`, `"criteria"`, or for an unfinished row `"budget"`, `"context"` or `"empty"`.
        traces (`list[list[int]]`, *optional*, with `output_trace=True`):
            Every generated token, erased or not.
        scores (`tuple[torch.Tensor]`, *optional*, with `output_scores=True`):
            For each token of the longest trace, the processed scores `(rows, vocabulary)`; zeros after a row's stop.
        logits (`tuple[torch.Tensor]`, *optional*, with `output_logits=True`):
            Likewise, before any processing.
    """

    sequences: torch.Tensor
    generated_tokens: list[int] | None = None
    peak_context: list[int] | None = None
    reductions: list[int] | None = None
    stop_reasons: list[str] | None = None
    traces: list[list[int]] | None = None
    scores: tuple[torch.Tensor, ...] | None = None
    logits: tuple[torch.Tensor, ...] | None = None


def join_sequences(input_ids: torch.Tensor, rows: list[Row], pad_token_id: int) -> torch.Tensor:
    """`input_ids`, one row of it for each of `rows`, followed by what survives."""
    survivors = [torch.tensor(row.survivors, dtype=torch.long) for row in rows]
    padded = pad_sequence(survivors, batch_first=True, padding_value=pad_token_id)
    return torch.cat([input_ids, padded.to(input_ids.device)], dim=1)


def by_step(per_row: list[list[torch.Tensor]]) -> tuple[torch.Tensor, ...] | None:
    """Turns each row's scores into one `[rows, vocabulary]` tensor a step."""
    return pad_sequence([torch.cat(steps) for steps in per_row]).unbind() if per_row and per_row[0] else None


def warn_of_unfinished(rows: list[Row]) -> None:
    """A bare tensor cannot say that a row is a thought cut short, so a warning does."""
    counts = Counter(row.stop_reason for row in rows)
    if causes := [f"{counts[reason]} {cause}" for reason, cause in UNFINISHED.items() if counts[reason]]:
        warnings.warn(
            f"Of {len(rows)} PENCIL row(s), {' and '.join(causes)}. Such a row is not an answer; "
            "return_dict_in_generate=True gives each row's stop reason.",
            stacklevel=4,
        )
