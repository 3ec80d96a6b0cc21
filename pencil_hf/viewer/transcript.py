"""A row as plain text, for a page that has no tokenizer and so no chat template."""

from collections.abc import Mapping
from typing import Any

from ..core.markers import escape
from ..traces.messages import Message, conversation
from ..traces.thoughts import describe


def prompt_and_trace(row: Mapping[str, Any]) -> tuple[str, str]:
    """Those of a chat are a transcript, and the assistant's last turn."""
    if not (chat := conversation(row)):
        return row["prompt"], row["completion"]
    history, learned = ([Message.read(message) for message in part] for part in chat)
    while learned and learned[-1].role != "assistant":
        learned.pop()
    if not learned:
        raise ValueError("this row has no message from the assistant")
    turns = [f"{escape(message.role)}: {_text(message)}" for message in [*history, *learned[:-1]]]
    return "\n\n".join([*turns, "assistant: "]), _text(learned[-1])


def _text(message: Message) -> str:
    """Markers count only where the assistant wrote them itself."""
    if message.role != "assistant":
        return escape(describe(message))
    calls = describe(Message(message.role, tool_calls=message.tool_calls))
    return "\n".join(filter(None, [message.reasoning, message.content, escape(calls)]))
