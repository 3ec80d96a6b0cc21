"""Sharing: a saved or pushed model takes its generation code, its tokenizer and a card with it."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.models.auto import tokenization_auto

from ..core.architecture import unwrap
from ..core.attach import is_attached
from ..core.saving import Writer, write_code
from ..model_card import CARD, Description, write_model_card

PLAIN_MODULE = "tokenization_plain"
PLAIN_SOURCE = """\
from transformers import PreTrainedTokenizerFast


class PlainTokenizer(PreTrainedTokenizerFast):
    '''Reads tokenizer.json as it is.'''
"""


def companion_writer(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Writer:
    """Writes what a saved folder needs to work without this package."""
    return partial(_write_companions, model, tokenizer)


def describe_model(
    model: PreTrainedModel,
    *,
    prompt: str | list[dict[str, str]],
    summary: str = "",
    results: Mapping[str, Mapping[str, float]] | None = None,
) -> None:
    """Sets what the model card says, for every later `save_pretrained` and `push_to_hub`.

    Args:
        model: A model that has been through `enable_pencil`.
        prompt: The prompt of the card's usage snippet: text, or a list of chat messages.
        summary: Markdown that says what the model does.
        results: For each test set, its metrics: `{"unseen problems": {"accuracy": 0.97, "peak context": 45}}`.
    """
    model = unwrap(model)
    if not is_attached(model) or getattr(model.save_pretrained.args[-1], "func", None) is not _write_companions:
        raise ValueError("Call enable_pencil(model, tokenizer) before describe_model.")
    model.pencil_description = Description(prompt, summary, results or {})


def _write_companions(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: str | Path, repo_id: str | None
) -> None:
    write_code(folder := Path(folder))
    _save_tokenizer(tokenizer, model.config.model_type, folder)
    if description := getattr(model, "pencil_description", None):
        write_model_card(folder, description, repo_id)
    elif repo_id or not (folder / CARD).exists():
        write_model_card(folder, Description(_placeholder_prompt(tokenizer)), repo_id, replace=False)


def _save_tokenizer(tokenizer: PreTrainedTokenizerBase, model_type: str, folder: Path) -> None:
    # Beside some configs, such as Qwen2's, AutoTokenizer swaps a plain tokenizer for the family's own, with other ids.
    # It does not if there is an auto_map, and reads the file named there only when asked to trust remote code.
    swapping = getattr(tokenization_auto, "MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS", ())
    if type(tokenizer) is PreTrainedTokenizerFast and model_type in swapping:
        tokenizer.init_kwargs["auto_map"] = {"AutoTokenizer": [None, f"{PLAIN_MODULE}.PlainTokenizer"]}
        (folder / f"{PLAIN_MODULE}.py").write_text(PLAIN_SOURCE, encoding="utf-8")
    tokenizer.save_pretrained(folder)


def _placeholder_prompt(tokenizer: PreTrainedTokenizerBase) -> str | list[dict[str, str]]:
    """A prompt that the tokenizer can read. It is never taken from training data, which may be private."""
    if tokenizer.chat_template:
        return [{"role": "user", "content": "Your problem here"}]
    try:
        tokenizer.encode("Your problem here")
    except Exception:  # the only type that `tokenizers` raises, here for an unknown word
        return tokenizer.decode(min(set(range(len(tokenizer))) - set(tokenizer.added_tokens_decoder)))
    return "Your problem here"
