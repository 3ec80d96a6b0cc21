"""Turns what users give `view` into one row of token ids."""

from collections.abc import Iterable, Mapping
from typing import Any

from jinja2 import TemplateError
lazy from transformers import PreTrainedTokenizerBase

from ..core.markers import CALL
from ..traces.encoding import TraceEncoder

# The encoder takes whole rows, so a message that comes without its chat is put behind this one.
ANY_CHAT = [{"role": "user", "content": "?"}]


def prompt_ids(tokenizer: PreTrainedTokenizerBase, prompt: Any) -> list[int]:
    """From text, chat messages, token ids, or a tokenizer's output, whose padding is dropped."""
    if isinstance(prompt, str) or _is_chat(prompt):
        return _encode(tokenizer, "prompt", prompt, "")[0]
    if isinstance(prompt, Mapping) and "input_ids" in prompt:
        ids = _one_row("prompt", prompt["input_ids"])
        if "attention_mask" in prompt:
            mask = _one_row("attention mask", prompt["attention_mask"])
            return [token for token, attended in zip(ids, mask, strict=True) if attended]
    else:
        ids = _one_row("prompt", prompt)
    pad = tokenizer.pad_token_id
    # Where the pad token is also the start token, one of them is no padding.
    padding = [pad, pad] if pad == tokenizer.bos_token_id else [pad]
    if ids[: len(padding)] == padding:
        raise ValueError("The prompt starts with padding. Give input_ids[row][attention_mask[row] == 1].")
    return ids


def trace_ids(tokenizer: PreTrainedTokenizerBase, name: str, trace: Any, prompt: Any) -> list[int]:
    """From text, the assistant's message, token ids, or the output of `generate`. `prompt` is as the user gave it."""
    if isinstance(trace, str) or _is_chat(trace):
        before = prompt if _is_chat(prompt) else ANY_CHAT if _is_chat(trace) else CALL
        return _encode(tokenizer, name, before, trace)[1]
    if isinstance(trace, Mapping) and "sequences" in trace:
        trace = trace.get("traces")
    elif isinstance(trace, Mapping):
        trace = trace.get("input_ids", trace)
    if trace is None:
        raise ValueError(f"There is no {name}. generate keeps traces only with output_trace=True.")
    return _one_row(name, trace)


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], Mapping)


def _encode(tokenizer: PreTrainedTokenizerBase, name: str, prompt: Any, trace: Any) -> tuple[list[int], list[int]]:
    try:
        turns = list(TraceEncoder(tokenizer)({"prompt": prompt, "completion": trace}))
    except (ValueError, TemplateError) as error:
        raise ValueError(f"Cannot show this {name}: {error}") from None
    if len(turns) > 1:
        raise ValueError(f"A page plays one run, but the {name} has {len(turns)} turns of the assistant. Choose one.")
    return turns[0]


def _one_row(name: str, tokens: Any) -> list[int]:
    ids = _plain(tokens)
    if isinstance(ids, list) and ids and isinstance(ids[0], list):
        if len(ids) > 1:
            raise ValueError(f"A page plays one run, but the {name} has {len(ids)} rows. Choose one.")
        ids = ids[0]
    if not isinstance(ids, list) or not all(isinstance(token, int) for token in ids):
        raise ValueError(f"The {name} must be text, chat messages or token ids, not {tokens!r:.60}.")
    # A model may have more rows than its tokenizer has tokens, so only a negative id is surely a mistake.
    if ids and min(ids) < 0:
        raise ValueError(f"The {name} holds {min(ids)}, which is no token id. Give input_ids, not labels.")
    return ids


def _plain(value: Any) -> Any:
    """Tensors, arrays and other sequences as lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        return [item if isinstance(item, int) else _plain(item) for item in value]
    return value
