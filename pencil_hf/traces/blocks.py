"""Cuts text at its natural boundaries, to a number of tokens."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator

Count = Callable[[str], int]
# Paragraphs, lines, sentences, words. A word keeps the space before it, as its token does.
BOUNDARIES = [
    re.compile(r"\n[^\S\n]*\n(?:[^\S\n]*\n)*"),
    re.compile(r"\n+"),
    re.compile(r"(?<=[.!?])(?= +\S)|(?<=[。！？])"),
    re.compile(r"(?<=\S)(?= )"),
]
CODE = re.compile(r"```.*?```", re.DOTALL)


def head(text: str, most: int, count: Count) -> str:
    """The start of `text` in at most `most` tokens, up to the strongest boundary that fills half of them."""
    span = 8 * max(most, 1)  # look at no more of a long text than is needed
    while span < len(text) and count(text[:span]) <= most:
        span *= 2
    if span >= len(text) and count(text) <= most:
        return text
    text = text[:span]
    for cuts in _cuts(text):
        fitting = bisect_right(cuts, most, key=lambda cut: count(text[:cut]))
        if fitting and 2 * count(block := text[: cuts[fitting - 1]]) >= most:
            return block
    return ""


def tail(text: str, most: int, count: Count) -> str:
    """The end of `text` in at most `most` tokens, from the strongest boundary that fills half of them."""
    best = ""
    for cuts in _cuts(text):
        first = bisect_left(cuts, True, key=lambda cut: count(text[cut:]) <= most)
        best = text[cuts[first] :] if first < len(cuts) else best
        if 2 * count(best) >= most:
            break
    return best


def split_last(text: str) -> tuple[str, str]:
    """Sets apart the last paragraph, or else line, or else sentence. A block of code stays whole."""
    without_code = CODE.sub(lambda code: "`" * len(code[0]), text)
    for boundary in BOUNDARIES[:3]:
        if cuts := _inner(boundary, without_code):
            return text[: cuts[-1]], text[cuts[-1] :]
    return "", text


def _cuts(text: str) -> Iterator[list[int]]:
    for boundary in BOUNDARIES:
        yield _inner(boundary, text)
    yield list(range(1, len(text)))


def _inner(boundary: re.Pattern[str], text: str) -> list[int]:
    first, last = len(text) - len(text.lstrip()), len(text.rstrip())
    return [match.end() for match in boundary.finditer(text) if first < match.end() < last]
