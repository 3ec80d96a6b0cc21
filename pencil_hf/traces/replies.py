"""Finds the text that the assistant writes in a turn: what the chat template adds to its generation prompt.

Templates are written to render past turns, so some leave out the thought even of the last one. It is then put back
in the form that the template itself shows elsewhere. Whatever else a template drops is an error.
"""

import re
from dataclasses import replace
from typing import Any

from .messages import Message
from .template import PROBE, PROBE_CALL, Template

OPEN, CLOSE = "<think>", "</think>"
OPENS_A_THOUGHT = re.compile(rf"{OPEN}(\s*)\Z")
THINKING_ON = "turn thinking on in the column 'chat_template_kwargs', as with {'enable_thinking': True}"
THOUGHT = "the assistant's thought ('reasoning_content' or 'thinking')"


def render_turn(template: Template, history: list[Message], turn: Message) -> tuple[str, str]:
    """The generation prompt after `history`, and the reply that makes `turn` of it."""
    if not history:
        raise ValueError("it opens with the assistant's message, so there is no prompt")
    plain = _Turn(template, history)
    reply = plain.reply(turn)
    if dropped := _dropped(template, history, turn):
        beside = " from a message with 'tool_calls'" if turn.tool_calls else ""
        advice = f"; put it into 'content', or {THINKING_ON}" if dropped == [THOUGHT] else ""
        raise ValueError(f"the chat template drops {' and '.join(dropped)}{beside}{advice}")
    if not _shows(reply, turn.content):
        raise ValueError(f"the chat template drops a part of the assistant's 'content'; if a thought, {THINKING_ON}")
    return plain.prompt, reply


def split_thought(content: str) -> tuple[str, str]:
    """The thought and the answer of a content that has `</think>`."""
    thought, _, answer = content.partition(CLOSE)
    return thought.lstrip().removeprefix(OPEN).strip("\n"), answer.lstrip("\n")


class _Turn:
    def __init__(self, template: Template, history: list[Message]) -> None:
        self.template, self.history = template, history
        self.prompt = template.render(history, prompt=True)
        self.opened = OPENS_A_THOUGHT.search(self.prompt)

    def reply(self, turn: Message) -> str:
        if self.opened and CLOSE in turn.content and not turn.reasoning:
            reply = self._added(turn)
            if reply is not None and OPEN not in reply and _shows(reply, turn.content):
                return reply
            thought, answer = split_thought(turn.content)
            turn = replace(turn, reasoning=thought, content=answer, parts=())
        if (reply := self._added(turn)) is None:
            return self._after_another_opening(turn)
        if self.prompt.rstrip().endswith(CLOSE):
            return reply
        if turn.reasoning and reply == self._added(replace(turn, reasoning="")):
            return self._thought(turn.reasoning) + reply
        if not _shows(reply, turn.content):
            return (self._added(replace(turn, content=PROBE, parts=())) or "").replace(PROBE, turn.content)
        return reply

    def _added(self, turn: Message) -> str | None:
        """None if the rendered turn does not go on from the prompt."""
        if (whole := self.template.render([*self.history, turn])).startswith(self.prompt):
            return whole.removeprefix(self.prompt)
        header, rendered = self._tail(), self._tail(turn)
        return rendered.removeprefix(header) if rendered.startswith(header) else None

    def _tail(self, *turn: Message) -> str:
        """What follows the last message of the history: some templates rewrite earlier ones once there is a reply."""
        history = [*self.history[:-1], _marked(self.history[-1], "\ue001")]
        return self.template.render([*history, *turn], prompt=not turn).rpartition("\ue001")[2]

    def _after_another_opening(self, turn: Message) -> str:
        """The prompt opens a thought, or closes an empty one, and the rendered turn does not."""
        header, bare = self._tail(), self._tail(replace(turn, reasoning=""))
        if self.opened and bare.startswith(header := header.removesuffix(self.opened[0])):
            answer = re.sub(rf"\A\s*(?:{OPEN})?\s*{CLOSE}", "", bare.removeprefix(header))
            return turn.reasoning + self.opened[1] + CLOSE + self.opened[1] * 2 + answer
        usual = self._tail(Message("assistant", PROBE)).partition(PROBE)[0]
        if not turn.reasoning and header.startswith(usual) and bare.startswith(usual):
            return bare.removeprefix(usual)
        raise ValueError(
            f"the chat template's generation prompt ends {self.prompt[-40:]!r}, and the assistant's message does not "
            f"go on from there; if it has a thought, in {OPEN} or 'reasoning_content', {THINKING_ON}"
        )

    def _thought(self, thought: str) -> str:
        """As the template cuts it out of an earlier turn, or as it renders it before a tool call; else nothing."""
        question, call = Message("user", "?"), Message("assistant", tool_calls=(PROBE_CALL,))
        if PROBE not in self.template.render([question, Message("assistant", f"{OPEN}{PROBE}{CLOSE}?"), question]):
            return f"{OPEN}\n{thought}\n{CLOSE}\n\n"
        try:
            without, with_it = self._added(call), self._added(replace(call, reasoning=thought))
        except ValueError:  # the template takes no tool calls
            return ""
        return with_it.removesuffix(without) if without and with_it and with_it.endswith(without) else ""


def _dropped(template: Template, history: list[Message], turn: Message) -> list[str]:
    """Renders again, with a different mark in each field that is new since the assistant's last turn."""
    names: dict[str, str] = {}

    def mark(name: str) -> str:
        names[character := chr(0xF0000 + len(names))] = name
        return character

    def marked_call(call: dict[str, Any]) -> dict[str, Any]:
        name = call["function"]["name"]
        return {**call, "function": {**call["function"], "name": name + mark(f"the call of '{name}'")}}

    seen = max((index + 1 for index, message in enumerate(history) if message.role == "assistant"), default=0)
    history = history[:seen] + [_marked(new, mark(f"the '{new.role}' message")) for new in history[seen:]]
    if turn.reasoning.strip():
        turn = replace(turn, reasoning=turn.reasoning + mark(THOUGHT))
    if (split_thought(turn.content)[1] if CLOSE in turn.content else turn.content).strip():
        turn = _marked(turn, mark("the assistant's 'content'"))
    marked = _Turn(template, history)
    shown = marked.prompt + marked.reply(replace(turn, tool_calls=tuple(map(marked_call, turn.tool_calls))))
    return [name for character, name in names.items() if character not in shown]


def _marked(message: Message, mark: str) -> Message:
    parts = (*message.parts[:-1], message.parts[-1] + mark) if message.parts else ()
    return replace(message, content=f"{message.content}{mark}", parts=parts)


def _shows(reply: str, content: str) -> bool:
    """Whether all of `content` is there, in order. A template may change its white space and its thought's tags."""
    reply, position = "".join(reply.split()), 0
    for piece in re.split(f"{OPEN}|{CLOSE}", "".join(content.split())):
        if (position := reply.find(piece, position)) < 0:
            return False
        position += len(piece)
    return True
