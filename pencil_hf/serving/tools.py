"""Finds the tool calls in a finished answer, with the tokenizer's own response template."""

import json
import uuid
from typing import Any

from ..traces.messages import Message


def split_tool_calls(tokenizer: Any, answer: str, tools: list[dict[str, Any]]) -> tuple[str, list[dict[str, Any]]]:
    """The content and the calls, in OpenAI's form. A call that the model got wrong stays in the content."""
    try:
        message = Message.read({"role": "assistant", **tokenizer.parse_response(answer, prefix="", tools=tools)})
    except ValueError, LookupError, TypeError:
        return answer, []
    calls = [
        {"index": index, "id": f"call_{uuid.uuid4().hex}", "type": "function", "function": _spell(call["function"])}
        for index, call in enumerate(message.tool_calls)
    ]
    return message.content if calls else answer, calls


def _spell(function: dict[str, Any]) -> dict[str, str]:
    return {"name": function["name"], "arguments": json.dumps(function["arguments"], ensure_ascii=False)}
