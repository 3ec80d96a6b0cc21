"""Follows a model that is copying from its live context, also where it leaves tokens out or puts some in.

Tokens are characters here, so that the searches are `str.find`.
"""

from typing import NamedTuple

CHARACTERS = 0xFFFFF  # Beyond a million, ids share characters. That can only spoil a guess.
AHEAD = 24  # How many tokens a copy may leave out,
BEHIND = 8192  # and how far back a new one is looked for.


def as_text(tokens: list[int]) -> str:
    return "".join([chr(token & CHARACTERS) for token in tokens])


class Copy(NamedTuple):
    """The `place` that would be copied next, and how many tokens in a row it has foretold; -1 after an insertion."""

    place: int = 0
    streak: int = -1

    def follow(self, text: str) -> "Copy":
        """The copy after the last token of `text`."""
        place, streak = self
        end = len(text) - 1
        if place < end and text[place] == text[end]:
            return Copy(place + 1, max(streak, 0) + 1)
        found = (
            _latest(text, (8,))
            or _ahead(text, place, (2, 1))
            or _latest(text, (4, 2, 1) if streak < 0 else ())  # One odd token may be an insertion.
        )
        return Copy(found, 0) if found else Copy(place, -1)


def _latest(text: str, lengths: tuple[int, ...]) -> int:
    """Where the end of `text` last ended before, trying each of `lengths` in turn; 0 if nowhere."""
    for length in lengths:
        if (start := text.rfind(text[-length:], -BEHIND, -1)) >= 0:
            return start + length
    return 0


def _ahead(text: str, place: int, lengths: tuple[int, ...]) -> int:
    """Likewise, where it next ends soon after `place`."""
    for length in lengths:
        if (start := text.find(text[-length:], max(place - length + 1, 0), min(place + AHEAD, len(text) - 1))) >= 0:
            return start + length
    return 0
