"""The rule: `C [CALL] T [SEP] A [RETURN]` becomes `C A`."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

Item = TypeVar("Item")


class Markers(NamedTuple):
    """The token ids of `[CALL]`, `[SEP]` and `[RETURN]`."""

    call: int
    sep: int
    ret: int

    @classmethod
    def from_config(cls, config: Any) -> "Markers":
        """The markers that `enable_pencil` stored in `config.pencil`."""
        stored = getattr(config, "pencil", None)
        if not stored:
            raise ValueError("This model has no PENCIL markers. Call enable_pencil(model, tokenizer) first.")
        return cls(stored["call_token_id"], stored["sep_token_id"], stored["return_token_id"])

    def to_config(self) -> dict[str, int]:
        """The value of `config.pencil`."""
        return {"call_token_id": self.call, "sep_token_id": self.sep, "return_token_id": self.ret}


class Reduction(NamedTuple):
    """Where the `[CALL]` and the `[SEP]` that a `[RETURN]` closes stand in the context."""

    call: int
    sep: int

    def apply(self, context: list[Item]) -> None:
        """Turns `C [CALL] T [SEP] A` into `C A`, in place; likewise any list that runs alongside the context."""
        del context[self.call : self.sep + 1]


def find_reduction(context: Sequence[int], markers: Markers) -> Reduction | None:
    """What a `[RETURN]` after `context` would close: the last `[SEP]`, and the last `[CALL]` before it."""
    sep = _last(context, markers.sep, len(context))
    call = _last(context, markers.call, sep)
    return Reduction(call, sep) if call >= 0 else None


def _last(context: Sequence[int], token: int, stop: int) -> int:
    # Ever longer stretches, so that the cost follows the distance and not the context's length.
    span = 64
    while stop > 0:
        start = max(stop - span, 0)
        if token in (stretch := context[start:stop]):
            return stop - 1 - stretch[::-1].index(token)
        stop, span = start, span * 4
    return -1


class Replay(NamedTuple):
    """The outcome of a run. `peak_context` counts the prompt, and each `[RETURN]` just before it erases."""

    context: list[int]
    reductions: int
    peak_context: int


def replay(prompt: Iterable[int], generated: Iterable[int], markers: Markers) -> Replay:
    """Applies the rule as if a model had written `generated`. A `[RETURN]` in the prompt is an ordinary token."""
    context = list(prompt)
    reductions = peak = 0
    for token in generated:
        if token == markers.ret and (reduction := find_reduction(context, markers)):
            peak = max(peak, len(context) + 1)
            reductions += 1
            reduction.apply(context)
        else:
            context.append(token)
    return Replay(context, reductions, max(peak, len(context)))
