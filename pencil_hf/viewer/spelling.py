"""Each token's text, for any kind of tokenizer."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

lazy from transformers import PreTrainedTokenizerBase

from ..core.markers import marker_ids

BROKEN = "\ufffd"
# A terminal would obey control characters and a browser would hide them, so they are shown as symbols.
VISIBLE = {code: chr(0x2400 + code) for code in range(32) if chr(code) not in "\n\t"}
VISIBLE |= dict.fromkeys([*range(0x7F, 0xA0), *range(0xD800, 0xE000)], BROKEN)
# Both would obey those that reorder the text after them.
VISIBLE |= {code: f"<U+{code:04X}>" for code in (0x61C, 0x200E, 0x200F, *range(0x202A, 0x202F), *range(0x2066, 0x206A))}


class Token(NamedTuple):
    id: int
    text: str


def visible(text: str) -> str:
    return text.translate(VISIBLE)


def as_written(tokenizer: PreTrainedTokenizerBase, ids: list[int], text: str) -> list[Token]:
    """For a word-level tokenizer, which drops white space: each word with all that comes before it in `text`."""
    tokens, stop = [], 0
    for token, word in zip(ids, tokenizer.convert_ids_to_tokens(ids), strict=True):
        start, stop = stop, text.index(word, stop) + len(word)
        tokens.append(Token(token, visible(text[start:stop])))
    return tokens


class Speller:
    """Called with token ids, gives one piece of text for each, with the space that comes before it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.markers = marker_ids(tokenizer)
        self._known: dict[tuple[int, ...], str] = {}

    def __call__(self, ids: Sequence[int]) -> list[str]:
        pieces = [self._text((token,)) for token in ids]
        # Byte-level tokens can split a character. Its first token then gets the text, and the others none.
        start = 0
        for index, piece in enumerate(pieces):
            if BROKEN not in piece:
                start = index + 1
                continue
            for first in range(max(start, index - 7), index):
                if BROKEN not in (whole := self._text(tuple(ids[first : index + 1]))):
                    pieces[first : index + 1] = [whole] + [""] * (index - first)
                    start = index + 1
                    break
        return pieces

    def tokens(self, ids: Sequence[int]) -> list[Token]:
        return list(map(cache(Token), ids, self(ids), strict=True))  # millions of tokens, but few different ones

    def _text(self, ids: tuple[int, ...]) -> str:
        if ids not in self._known:
            # Behind another token, because tokenizers drop the space that opens a text.
            before, after = (
                self.tokenizer.decode([self.markers.call, *more], clean_up_tokenization_spaces=False)
                for more in ((), ids)
            )
            self._known[ids] = visible(after.removeprefix(before))
        return self._known[ids]
