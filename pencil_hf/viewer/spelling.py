"""Each token's text, for any kind of tokenizer."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..core.markers import marker_ids

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

BROKEN = "\ufffd"
# A terminal would obey control characters and a browser would hide them, so they are shown as symbols.
VISIBLE = {code: chr(0x2400 + code) for code in range(32) if chr(code) not in "\n\t"}
VISIBLE |= dict.fromkeys(range(0x7F, 0xA0), BROKEN)


class Speller:
    """Called with token ids, gives one piece of text for each, with the space that comes before it."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self.tokenizer = tokenizer
        self.markers = marker_ids(tokenizer)
        self._known: dict[tuple[int, ...], str] = {}

    def __call__(self, ids: Sequence[int]) -> list[str]:
        pieces = [self._text((token,)) for token in ids]
        # Byte-level tokens can split a character. Its last token then gets the text, and the others none.
        start = 0
        for index, piece in enumerate(pieces):
            if BROKEN not in piece:
                start = index + 1
                continue
            for first in range(max(start, index - 7), index):
                if BROKEN not in (whole := self._text(tuple(ids[first : index + 1]))):
                    pieces[first : index + 1] = [""] * (index - first) + [whole]
                    start = index + 1
                    break
        return pieces

    def _text(self, ids: tuple[int, ...]) -> str:
        if ids not in self._known:
            # Behind another token, because tokenizers drop the space that opens a text.
            before, after = (
                self.tokenizer.decode([self.markers.call, *more], clean_up_tokenization_spaces=False)
                for more in ((), ids)
            )
            self._known[ids] = after.removeprefix(before).translate(VISIBLE)
        return self._known[ids]
