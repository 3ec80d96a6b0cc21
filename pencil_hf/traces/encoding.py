"""Turns one row of a data set into the token ids that generation would be given and would write."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..core.markers import DEFAULT_SPELLINGS, marker_ids, marker_spellings
from ..core.rule import Markers, replay
from .text import TextEncoder


class TraceEncoder:
    """Called with a row, yields the ids of a prompt and of its trace, once for each turn of the assistant."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if tokenizer.eos_token_id is None:
            raise ValueError("The tokenizer has no end token: set tokenizer.eos_token, then call enable_pencil.")
        self.tokenizer = tokenizer
        self.text = TextEncoder(tokenizer)
        self.markers = marker_ids(tokenizer)
        self.spellings = marker_spellings(tokenizer)
        self.end = tokenizer.eos_token_id

    def __call__(self, row: Mapping[str, Any]) -> Iterator[tuple[list[int], list[int]]]:
        if "prompt" in row and "completion" in row:
            prompt, completion = row["prompt"], row["completion"]
        elif "messages" in row:
            prompt, completion = [], row["messages"]
        else:
            raise ValueError(f"it needs 'prompt' and 'completion', or 'messages', but has {sorted(row)}")

        if isinstance(prompt, str) and isinstance(completion, str):
            yield self._prompt(prompt, add_special_tokens=True), self._trace(self._respell(completion))
        elif isinstance(prompt, list) and isinstance(completion, str | list):
            turns = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
            yield from self._chat(prompt, turns, {"tools": row.get("tools"), **(row.get("chat_template_kwargs") or {})})
        else:
            kinds = f"{type(prompt).__name__} and {type(completion).__name__}"
            raise ValueError(f"its prompt and completion must be text or lists of messages, not {kinds}")

    def _chat(
        self, prompt: list[dict[str, Any]], turns: list[dict[str, Any]], settings: dict[str, Any]
    ) -> Iterator[tuple[list[int], list[int]]]:
        if not all(isinstance(turn, dict) and isinstance(turn.get("content"), str) for turn in turns):
            raise ValueError("each message needs a 'role' and text as its 'content'")
        if not any(turn.get("role") == "assistant" for turn in turns):
            raise ValueError("it has no message from the assistant to learn")
        history = list(prompt)
        for turn in turns:
            if turn.get("role") == "assistant":
                if turn.get("tool_calls"):
                    raise ValueError("the assistant's 'tool_calls' cannot be learned: write them into its 'content'")
                # The trace bypasses the template, which might trim or rewrite it.
                text = self.tokenizer.apply_chat_template(
                    history, add_generation_prompt=True, tokenize=False, **settings
                )
                trace = self._respell(turn["content"])
                yield self._prompt(text, add_special_tokens=False), self._trace(trace)
                turn = {**turn, "content": self._survivors(trace)}
            history.append(turn)

    def _prompt(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if not (ids := self.text.stock(text, add_special_tokens=add_special_tokens)):
            raise ValueError("its prompt is empty, so there is no token to predict from")
        return ids

    def _trace(self, text: str) -> list[int]:
        ids = self.text.continuation(text.removesuffix(self.tokenizer.eos_token))
        if self.end in ids:
            raise ValueError(f"generation would stop at the {self.tokenizer.eos_token} in the middle of its trace")
        return [*ids, self.end]

    def _respell(self, text: str) -> str:
        """Puts a trace that has the default spellings into the tokenizer's."""
        changed = {old: new for old, new in zip(DEFAULT_SPELLINGS, self.spellings, strict=True) if old != new}
        if not any(old in text for old in changed):
            return text
        if any(new in text for new in changed.values()):
            raise ValueError(
                f"it has both spellings of the markers, {' '.join(changed)} and {' '.join(changed.values())}; "
                "write it with Trace(tokenizer), or escape(text, tokenizer) the one that is text"
            )
        return re.sub("|".join(map(re.escape, changed)), lambda match: changed[match[0]], text)

    def _survivors(self, trace: str) -> str:
        """What later turns see of a trace: the rule, applied to stretches of text in place of tokens."""
        pieces = re.split(f"({'|'.join(map(re.escape, self.spellings))})", trace.removesuffix(self.tokenizer.eos_token))
        texts = list(dict.fromkeys([*self.spellings, *pieces]))
        numbers = {text: number for number, text in enumerate(texts)}
        return "".join(
            texts[number] for number in replay([], map(numbers.__getitem__, pieces), Markers(0, 1, 2)).context
        )
