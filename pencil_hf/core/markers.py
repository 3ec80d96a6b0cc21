"""The markers as text: how a tokenizer spells them, and how to keep a user's text from being read as one."""

import re
from functools import cache
from typing import TYPE_CHECKING

from .rule import Markers

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

CALL = "[CALL]"
SEP = "[SEP]"
RETURN = "[RETURN]"
DEFAULT_SPELLINGS = (CALL, SEP, RETURN)

# A tokenizer's `init_kwargs` go to tokenizer_config.json and come back on loading.
SPELLINGS_KEY = "pencil_markers"
WORD_JOINER = "\u2060"


def marker_spellings(tokenizer: "PreTrainedTokenizerBase") -> tuple[str, ...]:
    """How `tokenizer` spells `[CALL]`, `[SEP]` and `[RETURN]`."""
    return tuple(tokenizer.init_kwargs.get(SPELLINGS_KEY, DEFAULT_SPELLINGS))


def marker_ids(tokenizer: "PreTrainedTokenizerBase") -> Markers:
    """The markers' token ids. Raises `ValueError` if `tokenizer` lacks one."""
    spellings = marker_spellings(tokenizer)
    ids = tokenizer.convert_tokens_to_ids(list(spellings))
    for spelling, token_id in zip(spellings, ids, strict=True):
        # An absent token is given the unknown token's id, which for GPT-2 is the end token.
        if token_id is None or tokenizer.convert_ids_to_tokens(token_id) != spelling:
            raise ValueError(f"The tokenizer has no {spelling} token. Call enable_pencil(model, tokenizer) first.")
    return Markers(*ids)


def escape(text: str, tokenizer: "PreTrainedTokenizerBase | None" = None) -> str:
    """Returns `text` in a form in which no tokenizer finds a marker.

    An invisible word joiner (U+2060) goes after the first character of each marker. Use it on a prompt that holds
    other people's text, in training and in generation alike; `Trace` does so itself for what it is given.

    Args:
        text: Any text.
        tokenizer: Needed only if it spells the markers in another way.
    """
    return escape_points(tokenizer).sub(WORD_JOINER, text)


def escape_points(tokenizer: "PreTrainedTokenizerBase | None" = None) -> re.Pattern[str]:
    """Matches the places at which `escape` puts a word joiner."""
    return _after_first_character(marker_spellings(tokenizer) if tokenizer is not None else ())


@cache
def _after_first_character(other_spellings: tuple[str, ...]) -> re.Pattern[str]:
    # Text that already looks escaped gains a joiner too, so that taking one away always restores it.
    spellings = dict.fromkeys(DEFAULT_SPELLINGS + other_spellings)
    return re.compile(
        "|".join(f"(?<={re.escape(text[0])})(?={WORD_JOINER}*{re.escape(text[1:])})" for text in spellings)
    )
