"""From logits to tokens. A draft token is kept only when it is the token chosen anyway, so drafts lose nothing."""

import time
from array import array
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import generation

from .rule import Reduction
from .sequence import Chunk, Sequence

# These read the scores alone, so one call serves every position of a pass.
CONTEXT_FREE = {
    generation.EpsilonLogitsWarper,
    generation.EtaLogitsWarper,
    generation.InfNanRemoveLogitsProcessor,
    generation.LogitNormalization,
    generation.MinPLogitsWarper,
    generation.SuppressTokensLogitsProcessor,
    generation.TemperatureLogitsWarper,
    generation.TopKLogitsWarper,
    generation.TopPLogitsWarper,
    generation.TypicalLogitsWarper,
}


def sample(chunks: list[Chunk], logits: Tensor) -> list[Iterable[int]]:
    """For each chunk, the token chosen before, within and after its draft. `logits` is `[sum(wanted), vocabulary]`.

    Where something must be called between one token and the next, the choices are made as `verify` asks for them.
    """
    logits = logits if logits.dtype == torch.float64 else logits.float()
    spans, end = [], 0
    for chunk in chunks:
        spans.append(range(end, end := end + chunk.wanted))
    raw = logits.clone() if any(chunk.sequence.params.output_logits for chunk in chunks) else logits
    _forbid(chunks, spans, logits)

    choices: list[Iterable[int]] = [()] * len(chunks)
    groups: dict[Any, list[int]] = {}
    for number, (chunk, span) in enumerate(zip(chunks, spans, strict=True)):
        params = chunk.sequence.params
        if params.output_scores or params.output_logits or not CONTEXT_FREE.issuperset(map(type, params.processors)):
            choices[number] = _one_by_one(chunk.sequence, logits[span.start : span.stop], raw[span.start : span.stop])
        else:
            groups.setdefault((params.do_sample, params.processors), []).append(number)
    for (do_sample, processors), numbers in groups.items():
        scores = logits if len(numbers) == len(chunks) else logits[[row for n in numbers for row in spans[n]]]
        try:
            for processor in processors:
                scores = processor(scores.new_empty(len(scores), 0, dtype=torch.long), scores)
        except Exception as error:  # It stops only those that asked for it.
            for number in numbers:
                chunks[number].sequence.fail(error)
            continue
        draws = [draw for n in numbers for draw in _draws(chunks[n].sequence, chunks[n].wanted)] if do_sample else None
        tokens, end = _pick(scores, draws), 0
        for number in numbers:
            choices[number] = tokens[end : (end := end + chunks[number].wanted)]
    return choices


def verify(
    chunk: Chunk, choices: Iterable[int], device: torch.device | str = "cpu"
) -> tuple[list[int], Reduction | None]:
    """Gives the sequence the confirmed part of its draft and one token more. Returns those, and what they erased."""
    sequence, params = chunk.sequence, chunk.sequence.params
    taken, reduction = [], None
    try:
        for guess, token in zip([*chunk.draft, None], choices, strict=False):
            if token < 0:
                raise ValueError("There is nothing to sample: the scores hold NaN or infinity, or forbid every token.")
            reduction = sequence.append(token)
            taken.append(token)
            if params.criteria and sequence.stop_reason in (None, "budget"):
                context, scores = _as_batch(sequence.context).to(device), tuple(sequence.scores) or None
                if any([criterion(context, scores) for criterion in sequence.criteria]):  # noqa: C419 - each must be called
                    sequence.stop_reason = "criteria"
            if token != guess or sequence.stop_reason:
                break
    except Exception as error:  # A caller's processor or criterion may raise anything. It stops this sequence alone.
        sequence.fail(error)
    if not sequence.stop_reason and time.monotonic() >= params.deadline:
        sequence.stop_reason, sequence.timed_out = "criteria", True
    return taken, reduction


def _forbid(chunks: list[Chunk], spans: list[range], logits: Tensor) -> None:
    """Rules out a `[RETURN]` that would match nothing, and an end token before `min_new_tokens`."""
    rows: list[int] = []
    tokens: list[int] = []
    for (sequence, _, _, draft, _), span in zip(chunks, spans, strict=True):
        rows += span[: sequence.unmatched_returns(draft)]
        tokens += [sequence.markers.ret] * (len(rows) - len(tokens))
        if (early := sequence.params.min_new_tokens - sequence.generated_tokens) > 0:
            for end in filter(range(logits.shape[1]).__contains__, sequence.params.eos_token_ids):
                rows += span[:early]
                tokens += [end] * (len(rows) - len(tokens))
    if rows:
        (logits.numpy() if logits.is_cpu else logits)[rows, tokens] = -np.inf


def _one_by_one(sequence: Sequence, logits: Tensor, raw: Tensor) -> Iterator[int]:
    """Processors see exactly the contexts that occur, in order."""
    params = sequence.params
    for step in range(len(logits)):
        scores, context = logits[step : step + 1], _as_batch(sequence.context).to(logits.device)
        for processor in sequence.processors:
            scores = processor(context, scores)
        if len(scores) != 1:
            raise ValueError("Under PENCIL a logits processor gets one row at a time, and must return one.")
        if params.output_logits:
            sequence.logits.append(raw[step : step + 1].clone())
        if params.output_scores:
            sequence.scores.append(scores.clone())
        yield _pick(scores, _draws(sequence, 1) if params.do_sample else None)[0]


def _pick(scores: Tensor, draws: list[float] | None) -> list[int]:
    """For each row its best token, or the one at the given quantile of its distribution; -1 if it has none."""
    if draws is None:
        # NumPy's argmax is several times quicker, but has no bfloat16, which a processor may return.
        return (scores.numpy() if scores.is_cpu and scores.dtype != torch.bfloat16 else scores).argmax(-1).tolist()
    cumulative = scores.softmax(-1).cumsum(-1, dtype=torch.float32 if scores.is_mps else torch.float64)
    totals = cumulative[:, -1:]
    tokens = torch.searchsorted(cumulative, cumulative.new_tensor(draws)[:, None] * totals, right=True)
    return torch.where(totals > 0, tokens.clamp_(max=scores.shape[1] - 1), -1)[:, 0].tolist()


def _draws(sequence: Sequence, count: int) -> list[float]:
    """The uniform numbers for the next tokens, by SplitMix64.

    Each depends on the seed and the token's number alone, so neither drafts nor other requests change a sample.
    """
    draws, bits = [], (1 << 64) - 1
    for step in range(sequence.generated_tokens, sequence.generated_tokens + count):
        x = sequence.seed + step * 0x9E3779B97F4A7C15 & bits
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & bits
        x = (x ^ x >> 27) * 0x94D049BB133111EB & bits
        draws.append(((x ^ x >> 31) >> 11) / (1 << 53))
    return draws


def _as_batch(tokens: list[int]) -> Tensor:
    return torch.from_numpy(np.frombuffer(array("q", tokens), dtype=np.int64))[None]
