"""Finds the thought and the answer in a row of ordinary reasoning data."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from math import isnan
from typing import Any

from .blocks import split_last
from .messages import Message, from_json
from .replies import CLOSE, OPEN

PROMPT_COLUMNS = ("prompt", "problem", "question")
THOUGHT_COLUMNS = ("completion", "segments", "blocks", "cot", "reasoning", "solution", "response", "answer")
MEMENTO = re.compile(
    r"\s*<\|block_start\|>(.*?)<\|block_end\|>\s*(?:<\|summary_start\|>(.*?)<\|summary_end\|>)?", re.DOTALL
)
MEMENTO_TAG = re.compile(r"<\|(?:block|summary)_(?:start|end)\|>")


@dataclass(frozen=True)
class Columns:
    """The columns that the caller named. The others are looked for under their usual names."""

    prompt: str | None = None
    thought: str | None = None
    answer: str | None = None

    def standard(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The row with `"messages"`, or else a `"prompt"` and a `"completion"`, which is a `Thought` or messages."""
        if row.get("messages") is not None and row.get("completion") is None and not self.thought:
            return {**row, "messages": from_json(row["messages"], "messages")}
        prompt, column = _find(row, self.prompt, PROMPT_COLUMNS), _find(row, self.thought, THOUGHT_COLUMNS)
        value, used = row[column], {prompt, column}
        # Beside whole solutions, a column "answer" is the grader's; beside blocks or a bare thought, the model's.
        bare = column == "reasoning"
        if isinstance(value, list) and all(isinstance(item, str) for item in value):
            value, bare, used = _listed(value, row.get("summaries")), True, {*used, "summaries"}
        elif isinstance(value, list) and all(isinstance(item, Mapping) and "text" in item for item in value):
            bare = all(item.get("type") != "answer" for item in value)
            value = "".join(map(_segment, value))
        if isinstance(value, str):
            value = Thought.of(value)
            # The end of a column "reasoning" is no answer, unless the caller says so by naming the column.
            lacks_answer = column == "reasoning" and CLOSE not in value.answer and not self.thought
            if self.answer or lacks_answer or bare and _is_given(row.get("answer")):
                value = value.with_answer(str(row[_find(row, self.answer, ("answer",))]))
        rest = {name: item for name, item in row.items() if name not in used}
        return {**rest, "prompt": row[prompt], "completion": value}


@dataclass(frozen=True)
class Thought:
    """A reply is `opening + text + answer`."""

    text: str
    answer: str
    opening: str = ""

    @classmethod
    def of(cls, reply: str) -> Thought:
        """The thought is what stands before `</think>`, or in Memento's markup, or else before the last paragraph."""
        if CLOSE in reply:
            before = reply[: reply.index(CLOSE)].rstrip()
            opening = match[0] if (match := re.match(rf"\s*{OPEN}\n*", before)) else ""
            return cls(before.removeprefix(opening), reply.removeprefix(before), opening)
        if tags := list(MEMENTO_TAG.finditer(reply)):
            return cls(reply[: tags[-1].end()], reply[tags[-1].end() :])
        return cls(*split_last(reply))

    def with_answer(self, answer: str) -> Thought:
        if CLOSE in self.answer:
            return Thought(self.text, f"{self.answer.rstrip()}\n\n{answer}", self.opening)
        text = self.text + self.answer
        return Thought(text, answer if text.endswith(("\n", "<|summary_end|>")) else f"\n\n{answer}")


def thoughts_of_run(messages: list[Message], named: bool) -> list[Thought]:
    """The thought of each of the assistant's turns on the way to one answer.

    A call that spans turns has to stand in the same place in each: the reasoning field if they are `named`, else
    inside `<think>` if any has that, else the content.
    """
    if named:
        return [Thought(message.reasoning, "") for message in messages]
    if any(CLOSE in message.content for message in messages):
        empty = f"{OPEN}\n\n{CLOSE}\n\n"
        return [Thought.of(turn.content if CLOSE in turn.content else empty + turn.content) for turn in messages]
    if len(messages) == 1 and not messages[0].tool_calls:
        return [Thought.of(messages[0].content)]
    return [Thought(turn.content, "") if turn.tool_calls else Thought("", turn.content) for turn in messages]


def given_blocks(thought: str) -> list[tuple[str, str | None]] | None:
    """The stretches of a thought in Memento's markup, each with its summary if it has one."""
    if not MEMENTO_TAG.search(thought):
        return None
    pieces = MEMENTO.split(thought)
    if tag := next(filter(None, (MEMENTO_TAG.search(piece or "") for piece in pieces)), None):
        raise ValueError(f"its {tag[0]} is not part of a whole block with its summary")
    blocks: list[tuple[str, str | None]] = [(pieces[0], None)]
    for block, summary, between in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
        blocks += [(block, summary), (between, None)]
    return blocks


def describe(message: Message) -> str:
    """A message as a summarizer reads it."""
    calls = [f"Called {call['function']['name']} with {call['function']['arguments']}" for call in message.tool_calls]
    content = f"Result: {message.content}" if message.role == "tool" else message.content
    return "\n".join(filter(None, [content, *calls]))


def _find(row: Mapping[str, Any], name: str | None, usual: tuple[str, ...]) -> str:
    for column in (name,) if name else usual:
        if _is_given(row.get(column)):
            return column
    given = ", ".join(repr(column) for column, value in row.items() if _is_given(value)) or "nothing"
    wanted = repr(name) if name else f"{' or '.join(map(repr, usual))}; name the column if it is another"
    raise ValueError(f"it has {given}, but no value under {wanted}")


def _is_given(value: Any) -> bool:
    """pandas writes NaN into an empty cell."""
    return value is not None and not (isinstance(value, float) and isnan(value))


def _listed(blocks: list[str], summaries: Any) -> str:
    """As Memento's markup. Without summaries the blocks are the paragraphs of a plain thought."""
    if summaries is None:
        return "\n\n".join(blocks)
    if not isinstance(summaries, list) or len(summaries) not in (len(blocks), len(blocks) - 1):
        raise ValueError(f"its 'summaries' must be a list with an entry for each of its {len(blocks)} blocks")
    pairs = zip(blocks, [*summaries, ""], strict=False)
    segments = [
        {"type": kind, "text": text} for pair in pairs for kind, text in zip(("block", "summary"), pair, strict=True)
    ]
    return "".join(map(_segment, segments))


def _segment(segment: Mapping[str, Any]) -> str:
    kind, text = segment.get("type"), segment["text"]
    if kind not in ("block", "summary", "answer") or not isinstance(text, str):
        raise ValueError(f"a segment needs text, and the type block, summary or answer, not {kind!r}")
    return text if kind == "answer" else f"<|{kind}_start|>{text}<|{kind}_end|>"
