"""Follows a model that is copying from its live context, also where it leaves tokens out or puts some in.

Tokens are characters here, so that the searches are `str.find` and the look-ups hash quickly.
"""

from collections.abc import Iterable

CHARACTERS = 0xFFFFF  # Beyond a million, ids share characters. That can only spoil a guess.
AHEAD = 24  # How many tokens a copy may leave out,
BEHIND = 8192  # and how far back a new one is looked for.
ADRIFT = -1  # The streak after a token that the copy did not foretell.


def as_text(tokens: Iterable[int]) -> str:
    return "".join([chr(token & CHARACTERS) for token in tokens])


def find_copy(text: str, place: int, streak: int) -> tuple[int, int]:
    """Moves a copy past the last token of `text`.

    `place` is what would be copied next, and `streak` is how many tokens in a row the copy has foretold.
    """
    end = len(text) - 1
    if place < end and text[place] == text[end]:
        return place + 1, max(streak, 0) + 1
    found = (
        _latest(text, 8)
        or text.find(text[end], place, min(place + AHEAD, end)) + 1
        or (streak == ADRIFT and (_latest(text, 3) or _latest(text, 1)))  # One odd token may be an insertion.
    )
    return (found, 0) if found else (place, ADRIFT)


def _latest(text: str, length: int) -> int:
    """Where the last `length` tokens of `text` last ended before; 0 if nowhere."""
    start = text.rfind(text[-length:], -BEHIND, -1)
    return start + length if start >= 0 else 0
