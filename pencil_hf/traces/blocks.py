"""Cuts text at its natural boundaries, to a number of tokens."""

import re
from bisect import bisect_right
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
AIMED_TRIES = 5


def head(text: str, most: int, count: Count) -> str:
    """The start of `text` in at most `most` tokens, up to the strongest boundary that fills half of them."""
    span = 8 * max(most, 1)  # look at no more of a long text than is needed
    while True:
        start = text[:span]
        for cuts in _cuts(start):
            length = _longest([*cuts, len(start)], most, lambda length: count(text[:length]))
            if length == len(start):
                break
            if length and 2 * count(text[:length]) >= most:
                return text[:length]
        else:
            return ""
        if start == text:
            return text
        span *= 2


def tail(text: str, most: int, count: Count) -> str:
    """The end of `text` in at most `most` tokens, from the strongest boundary that fills half of them."""
    best = ""
    for cuts in _cuts(text):
        length = _longest([len(text) - cut for cut in reversed(cuts)], most, lambda length: count(text[-length:]))
        best = text[-length:] if length else best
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


def _longest(lengths: list[int], most: int, tokens_in: Callable[[int], int]) -> int:
    """The last of these rising lengths that holds at most `most` tokens, or 0.

    Counting is the cost, so it first aims by the characters to a token seen so far, and bisects only if that fails.
    """
    low, high, rate = 0, len(lengths), 4.0
    for _ in range(AIMED_TRIES):
        if low < high:
            index = max(low, bisect_right(lengths, most * rate, low, high) - 1)
            tokens = tokens_in(lengths[index])
            low, high = (index + 1, high) if tokens <= most else (low, index)
            rate = lengths[index] / max(tokens, 1)
    fitting = bisect_right(lengths, most, low, high, key=tokens_in)
    return lengths[fitting - 1] if fitting else 0


def _cuts(text: str) -> Iterator[list[int]]:
    for boundary in BOUNDARIES:
        yield _inner(boundary, text)
    yield list(range(1, len(text)))


def _inner(boundary: re.Pattern[str], text: str) -> list[int]:
    first, last = len(text) - len(text.lstrip()), len(text.rstrip())
    return [match.end() for match in boundary.finditer(text) if first < match.end() < last]
