"""Word-level tokenizers: tokens are split at white space, and a newline is a token."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from tokenizers import Regex, Tokenizer, models, pre_tokenizers, processors

from ..core.markers import CALL, RETURN, SEP

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

START, END_OF_PROMPT, END = "<|startoftext|>", "<|endofprompt|>", "<|endoftext|>"
WORD = re.compile(r"\n|\S+")
SPECIAL_WORDS = (END, START, END_OF_PROMPT, CALL, SEP, RETURN)


def words_in(text: str) -> list[str]:
    """The words that a tokenizer needs for `text`. A marker is a token even where it touches a word."""
    for special in SPECIAL_WORDS:
        text = text.replace(special, " ")
    return WORD.findall(text)


def word_tokenizer(words: Iterable[str]) -> "PreTrainedTokenizerFast":
    """A tokenizer for these words and the markers. It opens each text with the start token, and refuses other words."""
    from transformers import PreTrainedTokenizerFast  # slow to import, and `pencil data` needs only the words

    vocabulary = dict.fromkeys([*SPECIAL_WORDS, *words])
    ids = {word: index for index, word in enumerate(vocabulary)}
    # The unknown token is not in the vocabulary, so an unknown word raises.
    tokenizer = Tokenizer(models.WordLevel(ids, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(WORD.pattern), behavior="removed", invert=True)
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
