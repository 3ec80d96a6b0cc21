"""The tokens of a whole pass. A draft token is kept only when it is the token chosen anyway, so drafts lose nothing."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..core.rule import Reduction
from ..core.sampler import choose, draws, forbid, pick, take
from ..core.settings import CONTEXT_FREE
from ..runners.batch import Chunk


def sample(chunks: list[Chunk], logits: Tensor) -> list[Iterable[int]]:
    """For each chunk, the token chosen before, within and after its draft. `logits` is `[sum(wanted), vocabulary]`.

    Where something must be called between one token and the next, the choices are made as `verify` asks for them.
    """
    logits = logits if logits.dtype == torch.float64 else logits.float()
    spans, end = [], 0
    for chunk in chunks:
        spans.append(range(end, end := end + chunk.wanted))
    raw = logits.clone() if any(chunk.sequence.params.output_logits for chunk in chunks) else logits
    forbid(logits, [(chunk.sequence, chunk.draft) for chunk in chunks])

    choices: list[Iterable[int]] = [()] * len(chunks)
    groups: dict[Any, list[int]] = {}
    for number, (chunk, span) in enumerate(zip(chunks, spans, strict=True)):
        params = chunk.sequence.params
        if params.output_scores or params.output_logits or not CONTEXT_FREE.issuperset(map(type, params.processors)):
            rows = (each[span.start : span.stop].split(1) for each in (logits, raw))
            choices[number] = map(partial(choose, chunk.sequence), *rows, strict=True)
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
        quantiles = [x for n in numbers for x in draws(chunks[n].sequence, chunks[n].wanted)] if do_sample else None
        tokens, end = pick(scores, quantiles), 0
        for number in numbers:
            choices[number] = tokens[end : (end := end + chunks[number].wanted)]
    return choices


def verify(
    chunk: Chunk, choices: Iterable[int], device: torch.device | str = "cpu"
) -> tuple[list[int], Reduction | None]:
    """Gives the sequence the confirmed part of its draft and one token more. Returns those, and what they erased."""
    sequence, reduction = chunk.sequence, None
    taken, before = [], sequence.generated_tokens
    try:
        for guess, token in zip([*chunk.draft, None], choices, strict=False):
            taken.append(token)
            reduction = take(sequence, token, device)
            if token != guess or sequence.stop_reason:
                break
    except Exception as error:  # A caller's processor or criterion may raise anything. It stops this sequence alone.
        sequence.fail(error)
    return taken[: sequence.generated_tokens - before], reduction
