"""Turns one row of a data set into the token ids that generation would be given and would write."""

from collections.abc import Iterator, Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from .chat import Chat
from .messages import from_json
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
        if row.get("messages") is not None and row.get("completion") is None:
            prompt, completion = [], from_json(row["messages"], "messages")
        elif "prompt" in row and "completion" in row:
            prompt, completion = row["prompt"], row["completion"]
        else:
            raise ValueError(f"it needs 'prompt' and 'completion', or 'messages', but has {sorted(row)}")

        if isinstance(prompt, str) and isinstance(completion, str):
            yield self._prompt(prompt), self._trace(completion)
        elif isinstance(prompt, list) and isinstance(completion, str | list):
            turns = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
            settings = from_json(row.get("chat_template_kwargs"), "chat_template_kwargs") or {}
            yield from Chat(self.text, {"tools": row.get("tools"), **settings}).turns(prompt, turns)
        else:
            kinds = f"{type(prompt).__name__} and {type(completion).__name__}"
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
