"""Text with markers to token ids: nothing is added to it, and escaped marker text becomes plain text."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

from tokenizers import Regex, Tokenizer, normalizers
from transformers import PreTrainedTokenizerBase

from ..core.markers import DEFAULT_SPELLINGS, WORD_JOINER, escape_points, marker_ids, marker_spellings
from ..core.rule import Markers, reduce


class UnknownWords(ValueError):
    """The tokenizer cannot spell these words."""

    def __init__(self, words: Iterable[str]) -> None:
        self.words = list(dict.fromkeys(words))
        super().__init__(self.words)

    def __str__(self) -> str:
        more = f" and {len(self.words) - 20:,} more" if len(self.words) > 20 else ""
        return f"the tokenizer finds words that are not in its vocabulary: {repr(self.words[:20])[1:-1]}{more}"


class TextEncoder:
    """Encodes the text of prompts and traces for a tokenizer that knows the markers."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.markers = marker_ids(tokenizer)
        self.spellings = marker_spellings(tokenizer)

    def stock(self, text: str, *, add_special_tokens: bool = False, **settings: Any) -> list[int]:
        """The tokenizer's own ids."""
        try:
            # Not verbose: a trace is meant to be longer than the model's context.
            return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False, **settings)
        except Exception as error:  # the only type that `tokenizers` raises
            raise self._unknown_words(text) or ValueError(f"the tokenizer cannot read it ({error})") from None

    def exact(self, text: str) -> list[int]:
        """The tokenizer's own ids, except that escapes are undone and no space appears after a marker."""
        ids = self.stock(text, split_special_tokens=False)
        written = [text.count(spelling) for spelling in self.spellings]
        if self._count_markers(ids) != written:
            raise ValueError("the tokenizer does not read its markers as tokens; call enable_pencil(model, tokenizer)")
        if not self.tokenizer.is_fast:
            if any(written) and hasattr(self.tokenizer, "sp_model"):
                raise ValueError("this SentencePiece tokenizer changes the spaces at markers; load its fast version")
            return ids
        unescape = False
        if WORD_JOINER in text:
            backend = _backend(self.tokenizer, len(self.tokenizer), unescape=True)
            # A vocabulary of whole words has no way to spell a marker as text, so there the escape stays.
            with suppress(Exception):  # the only type that `tokenizers` raises, here for an unknown word
                unescaped, unknown = backend.encode(text, add_special_tokens=False).ids, self.tokenizer.unk_token_id
                is_known = unescaped.count(unknown) <= ids.count(unknown)
                if unescape := is_known and self._count_markers(unescaped) == written:
                    ids = unescaped
        if any(written) and _changes_spaces(self.tokenizer):
            backend = _backend(self.tokenizer, len(self.tokenizer), unescape=unescape, keep_spaces=True)
            ids = self._take_after_markers(ids, backend.encode(text, add_special_tokens=False).ids)
        return ids

    def continuation(self, text: str) -> list[int]:
        """The ids with which a model writes `text` after other text."""
        ids = self.exact(self.spellings[0] + text)[1:]
        unknown = self.tokenizer.unk_token_id
        if unknown in ids and ids.count(unknown) > text.count(self.tokenizer.unk_token):
            raise self._unknown_words(text) or UnknownWords([self.tokenizer.unk_token])
        return ids

    def respell(self, trace: str) -> str:
        """Puts a trace that has the default spellings into the tokenizer's."""
        changed = {old: new for old, new in zip(DEFAULT_SPELLINGS, self.spellings, strict=True) if old != new}
        if not any(old in trace for old in changed):
            return trace
        if any(new in trace for new in changed.values()):
            raise ValueError(
                f"it has both spellings of the markers, {' '.join(changed)} and {' '.join(changed.values())}; "
                "write it with Trace(tokenizer), or escape(text, tokenizer) the one that is text"
            )
        return re.sub("|".join(map(re.escape, changed)), lambda match: changed[match[0]], trace)

    def survivors(self, trace: str, *, keep_markers: bool = False) -> str:
        """What is left of a trace: the rule, applied to stretches of text in place of tokens.

        With `keep_markers` only text goes, and the markers stay to part the tokens on either side of them.
        """
        pieces = re.split(f"({'|'.join(map(re.escape, self.spellings))})", trace)
        texts = [*self.spellings, *pieces]
        numbers = [self.spellings.index(piece) if index % 2 else index + 3 for index, piece in enumerate(pieces)]
        left = reduce(numbers, Markers(0, 1, 2))
        if keep_markers:
            left = list(filter({0, 1, 2, *left}.__contains__, numbers))
        return "".join(texts[number] for number in left)

    def _count_markers(self, ids: list[int]) -> list[int]:
        return [ids.count(marker) for marker in self.markers]

    def _take_after_markers(self, stock: list[int], exact: list[int]) -> list[int]:
        """After any other added token the model is used to the tokenizer's space, so there it stays."""
        added = set(self.tokenizer.added_tokens_decoder) - {self.tokenizer.unk_token_id}

        def stretches(ids: list[int]) -> list[list[int]]:
            starts = [index for index, token in enumerate(ids) if token in added]
            return [ids[start:stop] for start, stop in zip([0, *starts], [*starts, len(ids)], strict=True)]

        pairs = zip(stretches(stock), stretches(exact), strict=True)
        return [token for old, new in pairs for token in (new if old and old[0] in self.markers else old)]

    def _unknown_words(self, text: str) -> UnknownWords | None:
        for token in self.tokenizer.get_added_vocab():
            text = text.replace(token, " ")
        words = [word for word in dict.fromkeys(text.replace("\n", " \n ").split(" ")) if not self._knows(word)]
        return UnknownWords(words) if words else None

    def _knows(self, word: str) -> bool:
        try:
            return self.tokenizer.unk_token_id not in self.tokenizer.encode(word, add_special_tokens=False)
        except Exception:
            return False


@lru_cache(maxsize=8)
def _changes_spaces(tokenizer: PreTrainedTokenizerBase) -> bool:
    parts = tokenizer.backend_tokenizer.normalizer, tokenizer.backend_tokenizer.pre_tokenizer
    steps = [json.loads(part.__getstate__()) for part in parts if part is not None]
    return any(_keeping_spaces(step) != step for step in steps)


@lru_cache(maxsize=8)
def _backend(tokenizer: PreTrainedTokenizerBase, size: int, *, unescape: bool, keep_spaces: bool = False) -> Tokenizer:
    """A changed copy of the tokenizer. `size` renews it when tokens have been added."""
    settings = {**json.loads(tokenizer.backend_tokenizer.to_str()), "truncation": None, "padding": None}
    if keep_spaces:
        settings |= {name: _keeping_spaces(settings[name]) for name in ("normalizer", "pre_tokenizer")}
    backend = Tokenizer.from_str(json.dumps(settings))
    if unescape:
        # Markers are found before text is normalised, so a normaliser can undo `escape` without making new ones.
        undo = normalizers.Replace(Regex(f"(?:{escape_points(tokenizer).pattern}){WORD_JOINER}"), "")
        backend.normalizer = normalizers.Sequence([undo, backend.normalizer]) if backend.normalizer else undo
    return backend


def _keeping_spaces(step: Any) -> Any:
    """A step of tokenizer.json, less whatever adds or strips a space at the edges of the text between added tokens."""
    match step:
        case {"type": "Prepend" | "Strip"}:
            return None
        case {"type": "Metaspace", "prepend_scheme": "always"}:
            return {**step, "prepend_scheme": "first"}
        case {"type": "ByteLevel", "add_prefix_space": True}:
            return {**step, "add_prefix_space": False}
        case {"type": "Sequence"}:
            name = "normalizers" if "normalizers" in step else "pretokenizers"
            steps = step[name]
            if any(inner["type"] == "Metaspace" for inner in steps):  # it splits at spaces too, and keeps them
                steps = [inner for inner in steps if inner["type"] != "WhitespaceSplit"]
            return {**step, name: list(filter(None, map(_keeping_spaces, steps)))}
    return step
