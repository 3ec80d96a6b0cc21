"""What a client sees of a run. Erasing starts at a `[CALL]`, so all that comes before the first one is settled."""

from dataclasses import dataclass, field
from typing import Any

from ..core.sequence import Sequence
from ..traces.replies import CLOSE, OPEN, OPENS_A_THOUGHT

# Enough of the prompt to decode the next token by, and to see whether it opens a thought.
TAIL = 8


@dataclass
class Delta:
    content: str = ""
    reasoning: str = ""
    token_ids: list[int] = field(default_factory=list)
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


class Detokenizer:
    """Gives the text of tokens as they come. It holds back a character whose last byte is still to come."""

    def __init__(self, tokenizer: Any, before: list[int]) -> None:
        self.tokenizer, self.window, self.shown = tokenizer, list(before), len(before)

    def __call__(self, tokens: list[int], is_last: bool = False) -> str:
        self.window += tokens
        if len(self.window) == self.shown:
            return ""
        old, new = self._decode(self.window[: self.shown]), self._decode(self.window)
        if new.endswith("\ufffd") and not is_last:
            return ""
        fresh = self.window[self.shown :]
        self.window, self.shown = fresh, len(fresh)
        return new[len(old) :] if new.startswith(old) else self._decode(fresh)

    def _decode(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False) if tokens else ""


class Reply:
    """Splits one run into content and reasoning, and applies stop strings to the content.

    Content is the settled text, less a chat model's `<think>` block. Reasoning is all else, as it was written.

    Args:
        run: A sequence of the reply's own, for `follow`; or the engine's, once that has finished.
    """

    def __init__(
        self, run: Sequence, prompt: list[int], tokenizer: Any, stop: list[str], is_chat: bool, wants_reasoning: bool
    ) -> None:
        self.run, self.stop, self.wants_reasoning = run, stop, wants_reasoning
        self.finish_reason: str | None = None
        self.stop_reason: str | None = None
        self._delta = Delta()
        self._settled = 0  # no [CALL] is in context[:_settled]
        self._answer = Detokenizer(tokenizer, [] if is_chat else prompt[-TAIL:])
        self._thought, self._unspelled = Detokenizer(tokenizer, []), list[int]()
        self._held = ""  # may be the start of a tag or of a stop string
        self._part = "start" if is_chat else "answer"
        if is_chat and OPENS_A_THOUGHT.search(tokenizer.decode(prompt[-TAIL:])):
            self._part = "think"
        self._settle()

    def follow(self, tokens: list[int]) -> None:
        """Takes newly generated tokens, up to the one that completes a stop string."""
        run, context, call = self.run, self.run.context, self.run.markers.call
        for token in tokens:
            if self.finish_reason:
                return
            self._delta.token_ids.append(token)
            is_thought = self._settled < len(context) or token == call
            if is_thought and self.wants_reasoning and token not in run.params.eos_token_ids:
                self._unspelled.append(token)
            if run.append(token) or not is_thought:
                self._settle(is_thought)

    def finish(self, stop_reason: str) -> None:
        """Takes the reason for which the engine stopped."""
        if not self.finish_reason:
            self._read(self._answer([], is_last=True), is_last=True)
        if not self.finish_reason:
            is_open = self._settled < len(self.run.context) or self._part == "think"
            self.stop_reason = "unclosed" if stop_reason == "end" and is_open else stop_reason
            self.finish_reason = "stop" if self.stop_reason == "end" else "length"

    def take(self) -> Delta:
        """What is new since the last call."""
        self._spell_thought()
        delta, self._delta = self._delta, Delta()
        return delta

    def _settle(self, is_shown: bool = False) -> None:
        run, context, start = self.run, self.run.context, self._settled
        if start < len(context) and context[start] != run.markers.call:
            self._settled = start + [*context[start:], run.markers.call].index(run.markers.call)
            tokens = context[max(start, run.given) : self._settled]
            text = self._answer([token for token in tokens if token not in run.params.eos_token_ids])
            self._read(text, is_shown)

    def _read(self, text: str, is_shown: bool = False, is_last: bool = False) -> None:
        """`is_shown`: the text is a call's answer, which the reasoning has already."""
        text, self._held = self._held + text, ""
        if self._part == "start":
            if text.lstrip().startswith(OPEN):
                self._part, text = "think", text.lstrip().removeprefix(OPEN)
            elif OPEN.startswith(text.lstrip()) and not is_last:
                self._held = text
            else:
                self._part = "answer"
        if self._part == "think":
            thought, closed, text = text.partition(CLOSE)
            if closed:
                self._part = "gap"
            elif not is_last:
                thought, self._held = _hold(thought, [CLOSE])
            if self.wants_reasoning and not is_shown:
                self._spell_thought()
                self._delta.reasoning += thought
        if self._part == "gap" and (text := text.lstrip("\n")):
            self._part = "answer"
        if self._part == "answer":
            # The one that ends first, as if the text had come a character at a time.
            if found := [(at + len(stop), at) for stop in self.stop if (at := text.find(stop)) >= 0]:
                text, self.finish_reason, self.stop_reason = text[: min(found)[1]], "stop", "stop"
            elif not is_last:
                text, self._held = _hold(text, self.stop)
            self._delta.content += text

    def _spell_thought(self) -> None:
        self._delta.reasoning += self._thought(self._unspelled, is_last=bool(self.finish_reason))
        self._unspelled = []


def _hold(text: str, strings: list[str]) -> tuple[str, str]:
    """Splits off the longest end of `text` with which one of `strings` starts."""
    starts = range(max(len(text) - max(map(len, strings), default=0), 0), len(text))
    at = next((at for at in starts if any(string.startswith(text[at:]) for string in strings)), len(text))
    return text[:at], text[at:]
