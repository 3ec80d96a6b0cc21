"""A conversation as the model meets it: for each turn of the assistant, the prompt it reads and the reply it writes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..core.markers import escape
from ..core.rule import reduce
from .messages import Message, from_json, map_text
from .replies import render_turn
from .template import Template
from .text import TextEncoder


def chat_prompt_ids(
    tokenizer: PreTrainedTokenizerBase, messages: Sequence[Mapping[str, Any]], tools: Any = None, **settings: Any
) -> list[int]:
    """The token ids from which to generate the assistant's next turn: those that `tokenize_traces` trains it on.

    Marker text in tools, tool calls and other roles' messages stays text. In the assistant's own content and
    reasoning the markers count, so an earlier turn may be given as its whole trace or as what survived of it.

    Args:
        tokenizer: Has a chat template and knows the markers, as after `enable_pencil`.
        messages: The conversation so far.
        tools: A list, or JSON text.
        settings: For the chat template, such as `enable_thinking=False`.
    """
    chat = Chat(TextEncoder(tokenizer), {"tools": tools, **settings})
    history = [chat.as_history(chat.read(message)) for message in messages]
    return chat.reduced(chat.text.exact(chat.template.render(history, prompt=True)))


def end_of_turn_id(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """The token with which the chat template ends a reply, if there is one. Generation has to stop there."""
    try:
        ids = tokenizer.encode(Template(tokenizer, {}).closing(), add_special_tokens=False)
    except Exception:  # no template, or none that this tokenizer can use
        return None
    return ids[-1] if ids and tokenizer.eos_token_id not in ids and ids[-1] in tokenizer.added_tokens_decoder else None


class Chat:
    """Encodes one conversation. `settings` go to the chat template."""

    def __init__(self, text: TextEncoder, settings: Mapping[str, Any]) -> None:
        self.text, self.tokenizer = text, text.tokenizer
        self._escape = partial(escape, tokenizer=text.tokenizer)
        tools = [from_json(tool, "tools") for tool in from_json(settings.get("tools"), "tools") or ()]
        settings = {name: map_text(self._escape, value) for name, value in {**settings, "tools": tools or None}.items()}
        self.template = Template(text.tokenizer, settings)

    def read(self, message: Any) -> Message:
        """Markers count only where the assistant wrote them itself."""
        read = Message.read(message)
        calls, other = map_text(self._escape, [read.tool_calls, read.other])
        read = replace(read, tool_calls=tuple(calls), other=other)
        return read.edit(self._own_text if read.role == "assistant" else self._escape)

    def as_history(self, message: Message) -> Message:
        return message.edit(self.text.survivors) if message.role == "assistant" else message

    def reduced(self, ids: list[int]) -> list[int]:
        """A call that spans turns closes only once they are rendered."""
        return reduce(ids, self.text.markers)

    def turns(self, given: Sequence[Any], learned: Sequence[Any]) -> Iterator[tuple[list[int], list[int]]]:
        """Yields the ids of the prompt and of the reply, for each of the assistant's messages in `learned`."""
        history, messages = [self.as_history(self.read(message)) for message in given], list(map(self.read, learned))
        if not any(message.role == "assistant" for message in messages):
            raise ValueError("it has no message from the assistant to learn")
        for message in messages:
            if message.role == "assistant":
                yield self._encode(history, message)
            history.append(self.as_history(message))

    def _own_text(self, text: str) -> str:
        return self.text.respell(text.removesuffix(self.tokenizer.eos_token or ""))

    def _encode(self, history: list[Message], turn: Message) -> tuple[list[int], list[int]]:
        end, closing = self.tokenizer.eos_token, self.template.closing()
        if end in turn.reasoning + turn.content:
            raise ValueError(f"generation would stop at the {end} in the middle of its trace")
        prompt, reply = render_turn(self.template, history, turn)
        if end in reply:
            reply = reply[: reply.index(end)] + end
        elif closing:
            reply = reply.rstrip()
        # Spares tokenizing all of an agent's old tool results again at each turn.
        prompt = self.text.survivors(prompt, keep_markers=True)
        prompt_ids, whole = self.text.exact(prompt), self.text.exact(prompt + reply)
        ids = whole[len(prompt_ids) :]
        # The model cannot write a token that begins inside its prompt.
        if whole[: len(prompt_ids)] != prompt_ids or self.tokenizer.unk_token_id in ids:
            ids = self.text.continuation(reply)
        if not reply.endswith(end) and not (closing and ids[-1] in self.tokenizer.added_tokens_decoder):
            ids.append(self.tokenizer.eos_token_id)  # the template gives generation no token to stop at
        if self.text.markers.ret in (prompt_ids := self.reduced(prompt_ids)):
            raise ValueError("an earlier turn has a [RETURN] whose [CALL] the chat template no longer shows")
        return prompt_ids, ids
