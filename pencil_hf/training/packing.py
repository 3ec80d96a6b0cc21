"""Checks a training row, and cuts a long trace into windows that the model packs one at a time."""

from collections.abc import Iterator, Sequence
from math import ceil

from ..core.rule import Markers, follow

UNSUPERVISED = -100


def default_window(vocabulary: int) -> int:
    """Each row reads its context again, so long rows are quicker. With a large vocabulary their logits fill memory."""
    return 8192 if vocabulary <= 4096 else 2048


def cut_into_windows(
    input_ids: Sequence[int], labels: Sequence[int], markers: Markers, *, window: int, max_context: int | None
) -> Iterator[dict[str, list[int]]]:
    """Yields rows that together have the trace's loss: the then-live context, unsupervised, and the next stretch.

    The stretches are about equally long, and at most `window` tokens. Raises `ValueError` after the row that holds a
    token which generation could not reach.
    """
    if window < 1:
        raise ValueError(f"window must be at least 1, not {window}")
    if len(input_ids) != len(labels):
        raise ValueError(f"there are {len(input_ids)} input_ids but {len(labels)} labels")
    context: list[int] = []
    read, end = 0, len(input_ids)
    while (start := next((i for i in range(max(read, 1), end) if labels[i] != UNSUPERVISED), None)) is not None:
        _advance(context, input_ids, labels, range(read, start), markers, max_context)
        read = start + ceil((end - start) / ceil((end - start) / window))
        yield {
            "input_ids": [*context, *input_ids[start:read]],
            "labels": [*[UNSUPERVISED] * len(context), *labels[start:read]],
        }
        _advance(context, input_ids, labels, range(start, read), markers, max_context)
    if not read:
        raise ValueError("no token after the first is supervised, so there is nothing to learn")


def _advance(
    context: list[int], ids: Sequence[int], labels: Sequence[int], span: range, markers: Markers, limit: int | None
) -> None:
    """Moves `context` over a span of the row."""

    def check_length(length: int, at: int) -> None:
        if limit is not None and length > limit:
            raise ValueError(
                f"the live context reaches {length:,} tokens at token {at:,}, but the model takes at most {limit:,}"
            )

    tokens, matched = list(ids[span.start : span.stop]), set()
    for index, reduction in follow(context, tokens, markers):
        matched.add(at := span[index])
        check_length(len(context) + reduction.erased, at)
        if not context and at + 1 < len(ids):
            raise ValueError(f"the [RETURN] at token {at:,} leaves no token to predict from")
    if len(matched) < tokens.count(markers.ret):
        for at in span:
            if ids[at] == markers.ret and at not in matched and labels[at] != UNSUPERVISED:
                raise ValueError(f"the [RETURN] at token {at:,} has no [CALL] ... [SEP] before it")
    # The row's last token is a target and never an input.
    check_length(len(context) - (span.stop == len(ids)), min(span.stop, len(ids) - 1))
