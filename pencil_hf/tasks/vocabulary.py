"""Word-level tokenizers: tokens are split at white space, and a newline is a token."""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any

from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors
lazy from transformers import PreTrainedTokenizerFast  # slow, and `pencil data` needs only the words

from ..core.markers import CALL, RETURN, SEP
from ..core.rule import Markers, reduce

START, END_OF_PROMPT, END = "<|startoftext|>", "<|endofprompt|>", "<|endoftext|>"
# The same words for `tokenizers` and for `re`, to which alone four control characters are white space.
WORD_PATTERN, WORD = r"\n|\S+", re.compile(r"\n|[\S\x1c-\x1f]+")
SPECIAL_WORDS = (END, START, END_OF_PROMPT, CALL, SEP, RETURN)
# The rule only compares tokens, so it works on words as on ids.
WORD_MARKERS = Markers(CALL, SEP, RETURN)  # type: ignore[arg-type]


def tokens_in(text: str) -> list[str]:
    """The tokens of `text`. A marker is one even where it touches a word."""
    for special in SPECIAL_WORDS:
        text = text.replace(special, f" {special} ")
    return WORD.findall(text)


def surviving(words: Iterable[str]) -> list[str]:
    """What the rule leaves of these words."""
    return reduce(words, WORD_MARKERS)  # type: ignore[return-value]


def words_in(text: str) -> list[str]:
    """The words that a tokenizer needs for `text`, beside those that each has."""
    return [word for word in tokens_in(text) if word not in SPECIAL_WORDS]


def word_tokenizer(words: Iterable[Any]) -> PreTrainedTokenizerFast:
    """A tokenizer for these words and the markers. It opens each text with the start token, and refuses other words.

    Args:
        words: Words, integers, texts of several words, or rows with a `"prompt"` and a `"completion"`. They get their
            ids in the order given; the words of rows and of a set, in sorted order.
    """
    vocabulary = dict.fromkeys([*SPECIAL_WORDS, *_words_of(words)])
    ids = {word: index for index, word in enumerate(vocabulary)}
    # The unknown token is not in the vocabulary, so an unknown word raises.
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(WORD_PATTERN), behavior="removed", invert=True)
    tokenizer.post_processor = processors.TemplateProcessing(f"{START} $A", special_tokens=[(START, ids[START])])
    wrapped = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=START,
        eos_token=END,
        pad_token=END,
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
    )
    wrapped.add_tokens([END_OF_PROMPT, CALL, SEP, RETURN], special_tokens=True)
    return wrapped


def _words_of(items: Iterable[Any]) -> Iterator[str]:
    if isinstance(items, str) and (len(items) < 2 or re.search(r"\s", items)):
        items = [items]
    elif isinstance(items, str):
        advice = "For each character as a word, pass list(text); for one word, [text]."
        if len(set(items)) < len(items):  # not an alphabet
            raise TypeError(f"word_tokenizer was given the one string {items!r}. {advice}")
        warnings.warn(f"word_tokenizer reads the one string {items!r} as an alphabet. {advice}", stacklevel=3)
    elif isinstance(items, Mapping) and "completion" in items:
        items = [items]
    elif isinstance(items, set | frozenset):
        items = sorted(items, key=str)
    in_rows: set[str] = set()
    for item in items:
        if isinstance(item, str | Integral):
            yield from words_in(str(item))
        elif isinstance(item, Mapping) and all(isinstance(item.get(name), str) for name in ("prompt", "completion")):
            in_rows.update(words_in(f"{item['prompt']} {item['completion']}"))
        else:
            raise TypeError(
                f"word_tokenizer takes words, integers, or rows of 'prompt' and 'completion' text, not {item!r:.80}."
            )
    yield from sorted(in_rows)
