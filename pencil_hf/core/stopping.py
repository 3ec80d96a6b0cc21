"""Stop strings, for any tokenizer."""

from collections.abc import Sequence
from itertools import takewhile
from operator import eq
from typing import Any

from torch import Tensor

from .rule import Markers


class StopStrings:
    """Stops when the last token of the live context completes one of `strings`. With `call`, not inside a call."""

    def __init__(self, tokenizer: Any, strings: str | list[str], call: int | None = None) -> None:
        self.tokenizer, self.call = tokenizer, call
        self.strings = [strings] if isinstance(strings, str) else list(strings)
        # A token is at least a byte, and the first of a text may lose a space.
        self.reach = max(len(string.encode()) for string in self.strings) + 2

    def __call__(self, input_ids: Tensor, scores: Any) -> bool:
        if self.call is not None and self.call in input_ids:
            return False
        tail = input_ids[0, -self.reach :].tolist()
        text = self.tokenizer.decode(tail)
        if not any(string in text for string in self.strings):
            return False
        old = shared_length(text, self.tokenizer.decode(tail[:-1]))
        return any(text.find(string, max(old - len(string) + 1, 0)) >= 0 for string in self.strings)


def shared_length(a: Sequence[Any], b: Sequence[Any]) -> int:
    """The length of the longest common prefix."""
    return sum(takewhile(bool, map(eq, a, b)))


def for_one_row(criterion: Any, markers: Markers) -> Any:
    """lm-evaluation-harness's criterion indexes the whole batch, and means the answer, not the thoughts."""
    if type(criterion).__name__ == "MultiTokenEOSCriteria":
        return StopStrings(criterion.tokenizer, criterion.sequence, markers.call)
    return criterion
