"""Turns one row of a data set into the token ids that generation would be given and would write."""

from collections.abc import Iterator, Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from .chat import Chat
from .messages import conversation, from_json
from .text import TextEncoder


class TraceEncoder:
    """Called with a row, yields the ids of a prompt and of its trace, once for each turn of the assistant."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if tokenizer.eos_token_id is None:
            raise ValueError("The tokenizer has no end token: set tokenizer.eos_token, then call enable_pencil.")
        self.tokenizer = tokenizer
        self.text = TextEncoder(tokenizer)
        self.markers = self.text.markers

    def __call__(self, row: Mapping[str, Any]) -> Iterator[tuple[list[int], list[int]]]:
        if chat := conversation(row):
            settings = from_json(row.get("chat_template_kwargs"), "chat_template_kwargs") or {}
            yield from Chat(self.text, {"tools": row.get("tools"), **settings}).turns(*chat)
        elif "prompt" not in row or "completion" not in row:
            raise ValueError(f"it needs 'prompt' and 'completion', or 'messages', but has {sorted(row)}")
        elif isinstance(row["prompt"], str) and isinstance(row["completion"], str):
            yield self._prompt(row["prompt"]), self._trace(row["completion"])
        else:
            kinds = f"{type(row['prompt']).__name__} and {type(row['completion']).__name__}"
            raise ValueError(f"its prompt and completion must be text or lists of messages, not {kinds}")

    def _prompt(self, text: str) -> list[int]:
        if not (ids := self.text.stock(text, add_special_tokens=True)):
            raise ValueError("its prompt is empty, so there is no token to predict from")
        return ids

    def _trace(self, text: str) -> list[int]:
        ids = self.text.continuation(self.text.respell(text).removesuffix(self.tokenizer.eos_token))
        if self.tokenizer.eos_token_id in ids:
            raise ValueError(f"generation would stop at the {self.tokenizer.eos_token} in the middle of its trace")
        return [*ids, self.tokenizer.eos_token_id]
