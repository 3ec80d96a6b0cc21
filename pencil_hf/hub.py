"""Sharing: a saved or pushed model takes its generation code, its tokenizer and a card with it."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from .generation.saving import write_code, write_with_model
from .model_card import CARD, Description, write_model_card


def make_shareable(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """From now on, each folder that `model` is saved in or pushed from works without this package."""
    write_with_model(model, partial(_write_companions, model, tokenizer))


def describe_model(
    model: PreTrainedModel,
    *,
    prompt: str | list[dict[str, str]],
    summary: str = "",
    results: Mapping[str, Mapping[str, float]] | None = None,
) -> None:
    """Sets what the model card says, for every later `save_pretrained` and push, `Trainer`'s included.

    Args:
        model: A model that has been through `enable_pencil`.
        prompt: The prompt of the card's usage snippet: text, or a list of chat messages.
        summary: Markdown that says what the model does.
        results: For each test set, its metrics: `{"unseen problems": {"accuracy": 0.97, "peak context": 45}}`.
    """
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    writer = getattr(model.save_pretrained, "args", [None])[-1]
    if getattr(writer, "func", None) is not _write_companions:
        raise ValueError("Call enable_pencil(model, tokenizer) before describe_model.")
    model.pencil_description = Description(prompt, summary, results or {})


def _write_companions(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path, repo_id: str | None
) -> None:
    write_code(folder)
    tokenizer.save_pretrained(folder)  # the markers are in no other
    if description := getattr(model, "pencil_description", None):
        write_model_card(folder, description, repo_id)
    elif repo_id or not (folder / CARD).exists():
        write_model_card(folder, Description(_placeholder_prompt(tokenizer)), repo_id, replace=False)


def _placeholder_prompt(tokenizer: PreTrainedTokenizerBase) -> str | list[dict[str, str]]:
    """A prompt that the tokenizer can read. It is never taken from training data, which may be private."""
    if tokenizer.chat_template:
        return [{"role": "user", "content": "Your problem here"}]
    try:
        tokenizer.encode("Your problem here")
    except Exception:  # the only type that `tokenizers` raises, here for an unknown word
        return tokenizer.decode(min(set(range(len(tokenizer))) - set(tokenizer.added_tokens_decoder)))
    return "Your problem here"
