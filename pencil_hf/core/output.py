"""What `generate` returns under the rule."""

import warnings
from collections import Counter
from dataclasses import dataclass

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers.utils import ModelOutput

from .sequence import Sequence

UNFINISHED = {
    "budget": "used up max_new_tokens, which counts erased tokens too",
    "context": "outgrew the model's context",
    "empty": "erased the whole context",
    "loop": "came back to an earlier context, and so would never end",
}
CUT_SHORT = {"criteria": "met max_time, or another criterion inside a call", "end": "ended inside a call"}


@dataclass
class PencilOutput(ModelOutput):
    """The result of `generate(..., return_dict_in_generate=True)`. Every list has one entry a row.

    Args:
        sequences (`torch.LongTensor` of shape `(rows, length)`):
            The prompt as given, the markers that closed its calls, the generated tokens that survive, and padding.
        attention_mask (`torch.LongTensor` of shape `(rows, length)`):
            Zero at the padding in `sequences`.
        contexts (`list[list[int]]`):
            The live context, which is what `sequences` reduces to. Either one continues the run.
        finished (`list[bool]`):
            Whether the row is an answer, and not a thought cut short.
        generated_tokens (`list[int]`):
            Tokens generated, erased ones included.
        peak_context (`list[int]`):
            The longest context, counting the prompt and each `[RETURN]` just before it erases.
        reductions (`list[int]`):
            How often the rule erased a thought.
        stop_reasons (`list[str]`):
            `"end"`, `"criteria"`, `"budget"`, `"context"`, `"loop"` or `"empty"`.
        traces (`list[list[int]]`, *optional*, with `output_trace=True`):
            Every generated token, erased or not.
        scores (`tuple[torch.Tensor]`, *optional*, with `output_scores=True`):
            For each token of the longest trace, the processed scores `(rows, vocabulary)`; zeros after a row's stop.
        logits (`tuple[torch.Tensor]`, *optional*, with `output_logits=True`):
            Likewise, before any processing.
    """

    sequences: torch.Tensor
    attention_mask: torch.Tensor | None = None
    contexts: list[list[int]] | None = None
    finished: list[bool] | None = None
    generated_tokens: list[int] | None = None
    peak_context: list[int] | None = None
    reductions: list[int] | None = None
    stop_reasons: list[str] | None = None
    traces: list[list[int]] | None = None
    scores: tuple[torch.Tensor, ...] | None = None
    logits: tuple[torch.Tensor, ...] | None = None


def collect(input_ids: torch.Tensor, mask: torch.Tensor, rows: list[Sequence], pad_token_id: int) -> PencilOutput:
    """`input_ids` and its `mask` have a row for each of `rows`."""
    completions = [torch.tensor(row.completion, dtype=torch.long) for row in rows]
    padded = pad_sequence(completions, batch_first=True, padding_value=pad_token_id).to(input_ids.device)
    real = pad_sequence(list(map(torch.ones_like, completions)), batch_first=True).to(input_ids.device)
    return PencilOutput(
        sequences=torch.cat([input_ids, padded], dim=1),
        attention_mask=torch.cat([mask.to(real), real], dim=1),
        contexts=[row.context for row in rows],
        finished=list(map(_is_finished, rows)),
        generated_tokens=[row.generated_tokens for row in rows],
        peak_context=[row.peak_context for row in rows],
        reductions=[row.reductions for row in rows],
        stop_reasons=[str(row.stop_reason) for row in rows],
        traces=[row.trace or [] for row in rows] if rows[0].params.output_trace else None,
        scores=_by_step([row.scores for row in rows]),
        logits=_by_step([row.logits for row in rows]),
    )


def warn_of_unfinished(rows: list[Sequence]) -> None:
    """A bare tensor cannot say that a row is a thought cut short, so a warning does, each time."""
    counts = Counter(str(row.stop_reason) for row in rows if not _is_finished(row))
    if counts:
        causes = " and ".join(f"{count} {(UNFINISHED | CUT_SHORT)[reason]}" for reason, count in counts.items())
        message = (
            f"Of {len(rows)} PENCIL row(s), {causes}. Such a row is not an answer; "
            "return_dict_in_generate=True gives each row's stop reason."
        )
        # Python shows a warning once for each registry.
        warnings.warn_explicit(message, UserWarning, "generate", 0, module=__name__, registry={})


def _is_finished(row: Sequence) -> bool:
    return row.stop_reason in ("end", "criteria") and not row.timed_out and not row.is_in_call


def _by_step(per_row: list[list[torch.Tensor]]) -> tuple[torch.Tensor, ...] | None:
    """Turns each row's scores into one `[rows, vocabulary]` tensor a step."""
    return pad_sequence([torch.cat(steps) for steps in per_row]).unbind() if per_row[0] else None
