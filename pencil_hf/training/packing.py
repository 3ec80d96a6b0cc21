"""Lays a trace out as one training row, and cuts long traces into windows.

The contexts of a run form a tree, so one row can hold them all: each generated token stands once, each returned
answer once more, and token `i` sees token `j` when `j <= i < erased_at[j]`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import ceil

from ..core.rule import Markers, Reduction, find_reduction

UNSUPERVISED = -100


@dataclass
class PackedRow:
    """Any number of traces, end to end. The lists run in step, one entry for each input token."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    targets: list[int] = field(default_factory=list)
    erased_at: list[int] = field(default_factory=list)

    def add(
        self, input_ids: Sequence[int], labels: Sequence[int], markers: Markers, max_context: int | None = None
    ) -> None:
        """Appends one unreduced trace, which sees none of the others."""
        start = _prompt_length(input_ids, labels)
        context = list(input_ids[:start])
        live: list[int] = []  # where each token of the context stands in the row
        self._lay_out(live, context, [*[UNSUPERVISED] * (start - 1), *labels[start : start + 1]])
        # The last token is a target and never an input.
        for stop, reduction in _follow(context, input_ids, start, len(input_ids) - 1, markers, max_context):
            self._lay_out(live, input_ids[start:stop], labels[start + 1 : stop + 1])
            if reduction:
                # After an empty answer the last token of C predicts again, so it too is laid out again.
                kept = min(reduction.call, len(context) - 1)
                self._erase(live, kept)
                self._lay_out(live, context[kept:], [*[UNSUPERVISED] * (len(context) - kept - 1), labels[stop + 1]])
            start = stop + 1
        self._erase(live, 0)

    def close(self) -> None:
        """Appends one token without a target, which sees only itself."""
        live: list[int] = []
        self._lay_out(live, self.tokens[-1:], [UNSUPERVISED])
        self._erase(live, 0)

    def _lay_out(self, live: list[int], tokens: Sequence[int], targets: Sequence[int]) -> None:
        self.positions += range(len(live), len(live) + len(tokens))
        live += range(len(self.tokens), len(self.tokens) + len(tokens))
        self.tokens += tokens
        self.targets += targets
        self.erased_at += [0] * len(tokens)

    def _erase(self, live: list[int], kept: int) -> None:
        now = len(self.tokens)
        for index in live[kept:]:
            self.erased_at[index] = now
        del live[kept:]


def default_window(vocabulary: int) -> int:
    """Each row reads its context again, so long rows are quicker. With a large vocabulary their logits fill memory."""
    return 8192 if vocabulary <= 4096 else 2048


def cut_into_windows(
    input_ids: Sequence[int], labels: Sequence[int], markers: Markers, *, window: int, max_context: int | None
) -> Iterator[dict[str, list[int]]]:
    """Yields rows that together have the trace's loss: the then-live context, unsupervised, and the next stretch.

    The stretches are about equally long, and at most `window` tokens.
    """
    if window < 1:
        raise ValueError(f"window must be at least 1, not {window}")
    start, end = _prompt_length(input_ids, labels), len(input_ids)
    context = list(input_ids[:start])
    while start < end:
        if labels[start] == UNSUPERVISED:
            # Unsupervised tokens at the head of a row would pass for its prompt, so they join the context.
            stop = start + 1
        else:
            stop = start + ceil((end - start) / ceil((end - start) / window))
            yield {
                "input_ids": [*context, *input_ids[start:stop]],
                "labels": [*[UNSUPERVISED] * len(context), *labels[start:stop]],
            }
        for _ in _follow(context, input_ids, start, min(stop, end - 1), markers, max_context):
            pass
        start = stop


def _prompt_length(input_ids: Sequence[int], labels: Sequence[int]) -> int:
    if len(input_ids) != len(labels):
        raise ValueError(f"there are {len(input_ids)} input_ids but {len(labels)} labels")
    for index in range(1, len(labels)):
        if labels[index] != UNSUPERVISED:
            return index
    raise ValueError("no token after the first is supervised, so there is nothing to learn")


def _follow(
    context: list[int], tokens: Sequence[int], start: int, end: int, markers: Markers, max_context: int | None
) -> Iterator[tuple[int, Reduction | None]]:
    """Moves `context` over `tokens[start:end]`, pausing after each `[RETURN]` and at the end.

    Each of these tokens has a successor, which must be one that generation could reach.
    """
    while True:
        try:
            stop = tokens.index(markers.ret, start, end)
        except ValueError:
            stop = end
        context += tokens[start:stop]
        if max_context is not None and len(context) > max_context:
            raise ValueError(
                f"the live context reaches {len(context):,} tokens at token {stop:,}, "
                f"but the model takes at most {max_context:,}"
            )
        reduction = find_reduction(context, markers) if tokens[stop] == markers.ret else None
        if tokens[stop] == markers.ret and reduction is None:
            raise ValueError(f"the [RETURN] at token {stop:,} has no [CALL] ... [SEP] before it")
        if reduction is None or stop == end:
            yield stop, None
            return
        reduction.apply(context)
        if not context:
            raise ValueError(f"the [RETURN] at token {stop:,} leaves no token to predict from")
        yield stop, reduction
        start = stop + 1
