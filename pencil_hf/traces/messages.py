"""Reads chat messages, as data sets and OpenAI's API spell them, into one form."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class Message:
    """`parts` holds the pieces of `content`, where that was a list. A call's arguments are never JSON text."""

    role: str
    content: Any = ""
    reasoning: str = ""
    tool_calls: tuple[dict[str, Any], ...] = ()
    parts: tuple[str, ...] = ()
    other: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def read(cls, message: Any) -> Message:
        message = message.model_dump() if hasattr(message, "model_dump") else message  # as OpenAI's client gives it
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise ValueError("each message needs a 'role' and its 'content'")
        other = {name: value for name, value in message.items() if value is not None}
        if "function_call" in other:
            raise ValueError("a message has a 'function_call'; give it under 'tool_calls'")
        # Many templates print any role, and a misspelt assistant's turn would be read and not learned.
        if (role := other.pop("role")) not in ROLES and (meant := role.strip(" .").lower()) in ROLES:
            raise ValueError(f"a message has the role {role!r}; write it as {meant!r}")
        if role == "user" and "content" not in other:
            raise ValueError("a message of the user has no 'content'")
        content = other.pop("content", "")
        thoughts = {thought for name in REASONING_FIELDS if (thought := _text(other.pop(name, ""), name))}
        parts: list[str] = []
        if isinstance(content, list) and all(isinstance(part, Mapping) and "type" in part for part in content):
            if thought := "".join(_part_text(part) for part in content if part["type"] in REASONING_FIELDS):
                thoughts.add(thought)
            parts = [_part_text(part) for part in content if part["type"] not in REASONING_FIELDS]
            content = "".join(parts)
        elif role != "tool":  # a tool may answer with any value
            _text(content, "content")
        if len(thoughts) > 1:
            raise ValueError(f"a message has different thoughts under two of {', '.join(REASONING_FIELDS)}")
        calls = tuple(map(_read_call, from_json(other.pop("tool_calls", None) or (), "tool_calls")))
        return cls(role, content, "".join(thoughts), calls, tuple(parts), other)

    def edit(self, change: Callable[[str], str]) -> Message:
        """Changes the content and the reasoning. Parts stay apart if that comes to the same."""
        content, parts = map_text(change, self.content), tuple(map(change, self.parts))
        parts = parts if "".join(parts) == content else ()
        return replace(self, content=content, parts=parts, reasoning=change(self.reasoning))


def conversation(row: Mapping[str, Any]) -> tuple[list[Any], list[Any]] | None:
    """The messages that a row gives and those that it teaches; `None` if it is no chat."""
    prompt, completion = row.get("prompt"), row.get("completion")
    if completion is None and row.get("messages") is not None:
        prompt, completion = [], from_json(row["messages"], "messages")
        if not isinstance(completion, list):
            raise ValueError(f"its 'messages' must be a list, not {type(completion).__name__}")
    elif isinstance(completion, str):
        completion = [{"role": "assistant", "content": completion}]
    return (prompt, completion) if isinstance(prompt, list) and isinstance(completion, list) else None


def map_text(change: Callable[[str], str], value: Any) -> Any:
    """Changes every string in nested lists and dicts."""
    if isinstance(value, Mapping):
        return {map_text(change, key): map_text(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_text(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def from_json(value: Any, name: str) -> Any:
    """Data sets often keep a value whose shape varies as JSON text."""
    try:
        return json.loads(value.strip() or "null") if isinstance(value, str) else value
    except json.JSONDecodeError as error:
        raise ValueError(f"its '{name}' is text, but not JSON ({error})") from None


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"a message's '{name}' must be text, not {type(value).__name__}")
    return value


def _part_text(part: Mapping[str, Any]) -> str:
    if part["type"] not in ("text", *REASONING_FIELDS):
        raise ValueError(f"a message has a part of type '{part['type']}', and only text can be used")
    return _text(part.get(part["type"], part.get("text")), part["type"])


def _read_call(call: Any) -> dict[str, Any]:
    call = from_json(call, "tool_calls")
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError("each of a message's 'tool_calls' needs a function's 'name'")
    arguments = from_json(function.get("arguments"), "arguments") or {}
    rest = {name: value for name, value in call.items() if name not in ("name", "arguments")}
    return {"type": "function", **rest, "function": {"name": function["name"], "arguments": arguments}}
