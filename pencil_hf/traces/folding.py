"""Rewrites one row's thoughts as traces that keep within a context."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from typing import Any

from ..core.markers import escape
from ..core.rule import reduce, replay
from .blocks import head, tail
from .contexts import check_turns
from .encoding import TraceEncoder
from .messages import REASONING_FIELDS, Message
from .thoughts import Thought, describe, given_blocks, thoughts_of_run

Summarize = Callable[[str, str, int], str]
DEFAULT_ROOM = 1024
LEAST_ROOM = 24
# The [SEP][CALL] and [RETURN] round a summary.
MARKER_TOKENS = 3
TRIES = 3


@dataclass
class _Call:
    """The one call that holds all thoughts up to an answer. Lengths are of the live context, in tokens."""

    problem: str
    start: int  # with the [CALL]
    end: int  # the most allowed
    summary_tokens: int
    work: str = ""  # what the next summary replaces


class Converter:
    """Ends each block of a thought with a tail call to a summary, so that the context does not grow."""

    def __init__(
        self, encode: TraceEncoder, summarize: Summarize | None, max_context: int | None, summary_tokens: int | None
    ) -> None:
        self.encode, self.summarize = encode, summarize
        self.max_context, self.summary_tokens = max_context, summary_tokens
        self.limit = max_context or encode.tokenizer.model_max_length
        self.call, self.sep, self.ret = encode.text.spellings
        # The search for a cut has already counted the block and the summary that it settles on.
        self._count = lru_cache(maxsize=64)(lambda text: len(encode.text.continuation(self._escape(text))))

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        """Takes a row with the standard columns. Adds the context that it needs now, and that it needed before."""
        prompt, completion = row.get("prompt"), row.get("completion")
        if isinstance(completion, Thought):
            row = {**row, "prompt": self._escape(prompt) if isinstance(prompt, str) else prompt}
            name, (plain, traced) = "completion", self._reply(row, completion)
        else:
            name, given = ("messages", []) if completion is None else ("completion", prompt)
            if not isinstance(given, list) or not isinstance(row[name], list):
                raise ValueError("its prompt and thought must be text or lists of messages")
            plain, traced = self._chat(row, given, row[name])
        check_turns(turns := list(self.encode({**row, name: traced})), self.encode.text)
        if (peak := self._peak(turns)) > self.limit:
            raise ValueError(
                f"it needs a context of {peak:,} tokens, not {self.limit:,}, for what cannot be cut: the prompt, "
                "the answer, a tool's result, or the data's own blocks and summaries"
            )
        before = self._peak(list(self.encode({**row, name: plain})))
        return {**row, name: traced, "peak_context": peak, "cot_context": before}

    def _reply(self, row: dict[str, Any], thought: Thought) -> tuple[Any, Any]:
        """The completion with a plain thought, and with a trace."""
        plain = self._fill(thought, self._unmarked(thought))
        if not self._needs_cutting([thought]):
            return plain, self._fill(thought, self._as_given(thought))
        live = self._live({**row, "completion": self._fill(thought, self.call)})
        call = self._open(row["prompt"] if isinstance(row["prompt"], str) else _asked(row["prompt"]), live)
        return plain, self._fill(thought, self.call + self._cut(call, thought.text, call.start, last=True))

    def _chat(self, row: dict[str, Any], given: list[Any], messages: list[Any]) -> tuple[list[Any], list[Any]]:
        """The messages with plain thoughts, and with traces."""
        plain: list[Any] = []
        traced: list[Any] = []
        for working, group in groupby(messages, lambda message: Message.read(message).role in ("assistant", "tool")):
            run = list(group)
            before, after = self._run(row, [*given, *traced], run) if working else (run, run)
            plain += before
            traced += after
        return plain, traced

    def _run(self, row: dict[str, Any], history: list[Any], run: list[Any]) -> tuple[list[Any], list[Any]]:
        """Likewise for the assistant's turns and the tools' results between two messages of the user."""
        messages = list(map(Message.read, run))
        places = [index for index, message in enumerate(messages) if message.role == "assistant"]
        named = any(messages[index].reasoning for index in places)
        field = next(
            (name for index in places for name in REASONING_FIELDS if run[index].get(name)), "reasoning_content"
        )
        thoughts = dict(zip(places, thoughts_of_run([messages[index] for index in places], named), strict=True))

        def written(index: int, trace: str) -> dict[str, Any]:
            rest = {name: value for name, value in run[index].items() if name not in REASONING_FIELDS}
            if named:
                return {**rest, "content": self._escape(messages[index].content), field: trace}
            return {**rest, "content": self._fill(thoughts[index], trace)}

        def with_each(write: Callable[[Thought], str]) -> list[Any]:
            return [written(i, write(thoughts[i])) if i in thoughts else message for i, message in enumerate(run)]

        if not self._needs_cutting(list(thoughts.values())):
            return with_each(self._unmarked), with_each(self._as_given)
        traced: list[Any] = []
        call = None
        for index, message in enumerate(messages):
            if index in thoughts:
                live = self._live({**row, "prompt": history + traced, "completion": [written(index, self.call)]})
                opening = "" if call else self.call
                call = call or self._open(_asked(history), live)
                trace = self._cut(call, thoughts[index].text, live + bool(opening), last=index == places[-1])
                traced.append(written(index, opening + trace))
                message = message if named else replace(message, content=thoughts[index].answer)
            else:
                traced.append(run[index])
            if call:
                call.work += f"\n{describe(message)}\n"
        return with_each(self._unmarked), traced

    def _needs_cutting(self, thoughts: list[Thought]) -> bool:
        has_blocks = any(given_blocks(thought.text) for thought in thoughts)
        return not has_blocks and (len(thoughts) > 1 or any(thought.text.strip() for thought in thoughts))

    def _live(self, stub: Mapping[str, Any]) -> int:
        """The context before a turn's thought. This also finds what the template refuses, before any summarizing."""
        [(prompt, trace)] = self.encode(stub)
        return len(reduce(prompt, self.encode.markers)) + trace.index(self.encode.markers.call)

    def _open(self, problem: str, live: int) -> _Call:
        end = self.max_context or min(self.limit, live + DEFAULT_ROOM)
        if (room := end - live - 1 - MARKER_TOKENS) < LEAST_ROOM:
            raise ValueError(f"its prompt has {live:,} tokens, which leaves too little of {end:,} to think in")
        return _Call(problem, live + 1, end, min(self.summary_tokens or room // 4, room // 3))

    def _cut(self, call: _Call, thought: str, live: int, *, last: bool) -> str:
        """The trace of one turn's thought, which starts in a context of `live` tokens. The `last` closes the call."""
        trace = ""
        while True:
            block, summary = self._next_block(call, thought, call.end - live - MARKER_TOKENS, last)
            trace, thought = trace + self._escape(block), thought.removeprefix(block)
            if summary is None:
                call.work += block
                return trace
            reopening = "" if last and not thought else self.call
            trace += self.sep + reopening + self._escape(summary) + self.ret
            call.work, live = summary, call.start + self._count(summary)
            if not thought:
                return trace

    def _next_block(self, call: _Call, thought: str, room: int, last: bool) -> tuple[str, str | None]:
        """A block and its summary that fit into `room` together. A longer summary than planned gets a shorter block."""
        reserved = call.summary_tokens
        for _ in range(TRIES):
            block = head(thought, room - reserved, self._count)
            if thought and not block and self._count(call.work) <= reserved:
                break  # there is nothing to fold that would make room
            if block == thought and not last and self._count(call.work + block) <= call.summary_tokens:
                return block, None
            summary = self._summary(call, call.work + block, closing=last and block == thought)
            reserved = self._count(summary)
            # With no room for a block, a fold has to make some.
            fits = reserved + self._count(block) <= room if block else not thought or reserved < self._count(call.work)
            if fits:
                return block, summary
        raise ValueError(f"a summary of {reserved:,} tokens leaves no room to think in a context of {call.end:,}")

    def _summary(self, call: _Call, work: str, *, closing: bool) -> str:
        if self.summarize is None:
            most = min(call.summary_tokens, max(self._count(work) // 2, LEAST_ROOM))
            # Only the last summary may be all of the work: a tail call that changes nothing repeats its context.
            return work if closing and self._count(work) <= most else tail(work, most, self._count) or work
        summary = self.summarize(call.problem, work, call.summary_tokens)
        if not isinstance(summary, str) or not summary.strip():
            raise ValueError(f"the summarizer gave {summary!r}, not a summary")
        return summary.strip() + "\n\n"

    def _as_given(self, thought: Thought) -> str:
        """The data's summaries speak of their own block alone, so all of them stay."""
        return "".join(
            f"{self.call}{self._escape(block)}{self.sep}{self._escape(summary.strip())}\n\n{self.ret}"
            if summary and summary.strip()
            else self._escape(block)
            for block, summary in given_blocks(thought.text) or [(thought.text, None)]
        )

    def _unmarked(self, thought: Thought) -> str:
        return self._escape("".join(block for block, _ in given_blocks(thought.text) or [(thought.text, None)]))

    def _fill(self, thought: Thought, trace: str) -> str:
        return thought.opening + trace + self._escape(thought.answer)

    def _peak(self, turns: list[tuple[list[int], list[int]]]) -> int:
        return max(replay(prompt, trace, self.encode.markers).peak_context for prompt, trace in turns)

    def _escape(self, text: str) -> str:
        return escape(text, self.encode.tokenizer)


def _asked(history: list[Any]) -> str:
    return "\n\n".join(message.content for message in map(Message.read, history) if message.role == "user")
