"""The rule: `C [CALL] T [SEP] A [RETURN]` becomes `C A`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

Item = TypeVar("Item")
DEFAULT_BUDGET = 2_000_000  # tokens of a run, erased ones included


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

    @property
    def erased(self) -> int:
        """How many tokens go, the `[RETURN]` aside."""
        return self.sep + 1 - self.call

    def apply(self, context: list[Item]) -> None:
        """Turns `C [CALL] T [SEP] A` into `C A`, in place; likewise any list that runs alongside the context."""
        del context[self.call : self.sep + 1]


def find_reduction(
    context: Sequence[int], markers: Markers, first_call: int = 0, first_sep: int = 0
) -> Reduction | None:
    """What a `[RETURN]` after `context` would close: the last `[SEP]`, and the last `[CALL]` before it."""
    sep = _last(context, markers.sep, first_sep, len(context))
    call = _last(context, markers.call, first_call, sep)
    return Reduction(call, sep) if call >= 0 else None


def _last(context: Sequence[int], token: int, first: int, stop: int) -> int:
    # Ever longer stretches, so that the cost follows the distance and not the context's length.
    span = 64
    while stop > first:
        start = max(stop - span, first)
        if token in (stretch := context[start:stop]):
            return stop - 1 - stretch[::-1].index(token)
        stop, span = start, span * 4
    return -1


def follow(context: list[int], tokens: list[int], markers: Markers) -> Iterator[tuple[int, Reduction]]:
    """Adds `tokens` to `context` under the rule. After each reduction, yields its `[RETURN]`'s index and what it was.

    A `[RETURN]` that matches nothing is an ordinary token.
    """
    start, stop = 0, -1
    first_call = first_sep = 0  # No match starts before these, so a failed search is never repeated.
    for _ in range(tokens.count(markers.ret)):
        stop = tokens.index(markers.ret, stop + 1)
        context += tokens[start:stop]
        start = stop
        if reduction := find_reduction(context, markers, first_call, first_sep):
            reduction.apply(context)
            start, first_sep = start + 1, min(first_sep, reduction.call)
            yield stop, reduction
        else:
            first_sep = len(context)
            while first_call < len(context) and context[first_call] != markers.call:
                first_call += 1
    context += tokens[start:]


def reduce(tokens: Any, markers: Markers | Any) -> list[int]:
    """What is left of `tokens`, a list or a 1D tensor of ids, under the rule. `markers` may be a model's config."""
    markers = markers if isinstance(markers, Markers) else Markers.from_config(markers)
    context: list[int] = []
    for _ in follow(context, tokens.tolist() if hasattr(tokens, "tolist") else list(tokens), markers):
        pass
    return context


class Replay(NamedTuple):
    """The outcome of a run. `peak_context` counts the reduced prompt, and each `[RETURN]` just before it erases."""

    context: list[int]
    reductions: int
    peak_context: int


def replay(prompt: Iterable[int], generated: Iterable[int], markers: Markers) -> Replay:
    """Applies the rule as if a model had written `generated` after `prompt`."""
    context = reduce(prompt, markers)
    peaks = [len(context) + reduction.erased + 1 for _, reduction in follow(context, list(generated), markers)]
    return Replay(context, len(peaks), max([len(context), *peaks]))
