"""Renders messages with a chat template, in whichever of the usual forms that template reads."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any

from transformers import PreTrainedTokenizerBase

from .messages import REASONING_FIELDS, Message

# Put into a message to find out whether, and where, the template renders it.
PROBE = "\ue000"
PROBE_CALL = {"id": "123456789", "type": "function", "function": {"name": PROBE, "arguments": {"x": 1}}}
# Newer transformers takes a null content out of a message, but some templates render a tool call only beside one.
RESTORE_NULL_CONTENT = (
    "{% set restored = namespace(messages=[]) %}{% for message in messages %}"
    "{% set restored.messages = restored.messages + [dict(message, content=message.get('content'))] %}"
    "{% endfor %}{% set messages = restored.messages %}\n"
)


@dataclass(frozen=True)
class _Form:
    """The ways in which templates differ in what they expect of a message."""

    text_as_parts: bool = False
    reads_parts: tuple[str, ...] = ()  # roles
    arguments_as_json: bool = False
    content_beside_calls: str | None = ""

    def dress(self, message: Message) -> dict[str, Any]:
        result = {**message.other, "role": message.role, "content": message.content}
        if self.text_as_parts or (message.parts and message.role in self.reads_parts):
            result["content"] = [{"type": "text", "text": text} for text in message.parts or [message.content]]
        if message.reasoning:
            result |= dict.fromkeys(REASONING_FIELDS, message.reasoning)
        if message.tool_calls:
            result["tool_calls"] = [self._dress_call(call) for call in message.tool_calls]
            if not message.content and not self.text_as_parts:
                result["content"] = self.content_beside_calls
        return result

    def _dress_call(self, call: dict[str, Any]) -> dict[str, Any]:
        if not self.arguments_as_json:
            return call
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": arguments}}


class Template:
    """A tokenizer's chat template, with the tools and settings of one conversation."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, settings: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        source = tokenizer.get_chat_template(settings.get("chat_template"), settings.get("tools"))
        self._settings = {**settings, "chat_template": source}
        self._form = _find_form(tokenizer, source)

    def render(self, messages: Sequence[Message], *, prompt: bool = False) -> str:
        try:
            return _render(self._tokenizer, self._form, messages, add_generation_prompt=prompt, **self._settings)
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"{str(error).removesuffix('.')} (says the chat template)") from None

    def closing(self) -> str:
        """What follows the text of the assistant's last message."""
        return self.render([Message("user", "?"), Message("assistant", PROBE)]).rpartition(PROBE)[2].rstrip()


def _render(tokenizer: PreTrainedTokenizerBase, form: _Form, messages: Sequence[Message], **settings: Any) -> str:
    if form.content_beside_calls is None:
        settings["chat_template"] = RESTORE_NULL_CONTENT + settings["chat_template"]
    return tokenizer.apply_chat_template([form.dress(message) for message in messages], tokenize=False, **settings)


@lru_cache(maxsize=8)
def _find_form(tokenizer: PreTrainedTokenizerBase, source: str) -> _Form:
    def shows(form: _Form, count: int, *messages: Message) -> bool:
        try:
            # A list that the template only prints shows the probe as an escape sequence, or beside its keys.
            text = _render(tokenizer, form, messages, chat_template=source)
        except Exception:
            return False
        return text.count(PROBE) >= count and '"text"' not in text

    question = Message("user", PROBE)
    form = _Form()
    if not shows(form, 1, question) and shows(_Form(text_as_parts=True), 1, question):
        form = _Form(text_as_parts=True)
    for role, before in ("user", []), ("assistant", [Message("user", "?")]):
        wider = replace(form, reads_parts=(*form.reads_parts, role))
        if shows(wider, 2, *before, Message(role, parts=(PROBE, PROBE))):
            form = wider
    for as_json, content in product((False, True), ("", None)):
        candidate = replace(form, arguments_as_json=as_json, content_beside_calls=content)
        if shows(candidate, 2, question, Message("assistant", tool_calls=(PROBE_CALL,))):
            return candidate
    return form
