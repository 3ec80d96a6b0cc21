"""From logits to the next token of a sequence."""

import time
from array import array
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from .rule import Reduction
from .sequence import Sequence


def forbid(scores: Tensor, drafts: Iterable[tuple[Sequence, list[int]]]) -> None:
    """Rules out a `[RETURN]` that would match nothing, and an end token before `min_new_tokens`, in place.

    For each sequence in turn, `scores` has a row for its next token, and one more for each token of its draft.
    """
    rows: list[int] = []
    tokens: list[int] = []
    end = 0
    for sequence, draft in drafts:
        span = range(end, end := end + len(draft) + 1)
        rows += span[: sequence.unmatched_returns(draft)]
        tokens += [sequence.markers.ret] * (len(rows) - len(tokens))
        if (early := sequence.params.min_new_tokens - sequence.generated_tokens) > 0:
            for token in filter(range(scores.shape[1]).__contains__, sequence.params.eos_token_ids):
                rows += span[:early]
                tokens += [token] * (len(rows) - len(tokens))
    if rows:
        _indexable(scores)[rows, tokens] = -np.inf


def choose(sequence: Sequence, scores: Tensor, logits: Tensor) -> int:
    """Runs the sequence's processors on `scores`, which are `logits` after `forbid`. Both are `[1, vocabulary]`."""
    params = sequence.params
    context = _as_batch(sequence.context).to(scores.device) if params.processors else None
    for processor in sequence.processors:
        scores = processor(context, scores)
    if len(scores) != 1:
        raise ValueError("Under PENCIL a logits processor gets one row at a time, and must return one.")
    if params.output_logits:
        sequence.logits.append(logits.clone())
    if params.output_scores:
        sequence.scores.append(scores.clone())
    return pick(scores, draws(sequence, 1) if params.do_sample else None)[0]


def take(sequence: Sequence, token: int, device: torch.device | str) -> Reduction | None:
    """Appends a chosen token, and asks the stopping criteria. Returns what it erased."""
    if token < 0:
        raise ValueError("There is nothing to sample: the scores hold NaN or infinity, or forbid every token.")
    reduction = sequence.append(token)
    if sequence.params.criteria and sequence.stop_reason in (None, "budget"):
        context, scores = _as_batch(sequence.context).to(device), tuple(sequence.scores) or None
        if any([criterion(context, scores) for criterion in sequence.criteria]):  # noqa: C419 - each must be called
            sequence.stop_reason = "criteria"
    if not sequence.stop_reason and time.monotonic() >= sequence.params.deadline:
        sequence.stop_reason, sequence.timed_out = "criteria", True
    return reduction


def pick(scores: Tensor, quantiles: list[float] | None) -> list[int]:
    """For each row its best token, or the one at the given quantile of its distribution; -1 if it has none."""
    if quantiles is None:
        return _indexable(scores).argmax(-1).tolist()
    cumulative = scores.softmax(-1).cumsum(-1, dtype=torch.float32 if scores.is_mps else torch.float64)
    totals = cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, cumulative.new_tensor(quantiles)[:, None] * totals, right=True)
    return torch.where(totals > 0, tokens.clamp_(max=scores.shape[1] - 1), -1)[:, 0].tolist()


def draws(sequence: Sequence, count: int) -> list[float]:
    """The uniform numbers for the next tokens, by SplitMix64.

    Each depends on the seed and the token's number alone, so neither drafts nor other requests change a sample.
    """
    numbers, bits = [], (1 << 64) - 1
    for step in range(sequence.generated_tokens, sequence.generated_tokens + count):
        x = sequence.seed + step * 0x9E3779B97F4A7C15 & bits
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & bits
        x = (x ^ x >> 27) * 0x94D049BB133111EB & bits
        numbers.append(((x ^ x >> 31) >> 11) / (1 << 53))
    return numbers


def _indexable(scores: Tensor) -> Tensor | np.ndarray:
    """NumPy is several times quicker, but has neither bfloat16 nor gradients."""
    return scores.numpy() if scores.is_cpu and scores.dtype != torch.bfloat16 and not scores.requires_grad else scores


def _as_batch(tokens: list[int]) -> Tensor:
    return torch.from_numpy(np.frombuffer(array("q", tokens), dtype=np.int64))[None]
