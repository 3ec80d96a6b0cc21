"""`enable_pencil`: prepares a stock model and its tokenizer."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import torch
from tokenizers import AddedToken
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..core.architecture import context_limit, unwrap
from ..core.markers import DEFAULT_SPELLINGS, SPELLINGS_KEY, marker_ids, marker_spellings
from ..core.rule import Markers
from ..core.settings import token_ids
from ..runners.architecture import check_architecture
from ..traces.chat import end_of_turn_id
from ..training.lora import remember_untrained_markers
from .hub import companion_writer
from .loading import attach_rule

# For a tokenizer that already uses one of the default spellings, as BERT's does [SEP].
SPARE_SPELLINGS = ("[PENCIL_CALL]", "[PENCIL_SEP]", "[PENCIL_RETURN]")
RELATED_WORDS = ("call", "answer", "return")


def enable_pencil(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, *, markers: Sequence[str] | None = None
) -> None:
    """Makes `model` follow the rule, in `forward` and in `generate`, in place. Safe to call twice.

    Markers that the tokenizer lacks are added, with embeddings that leave the model's greedy output unchanged. The
    tokenizer learns the model's context length, and the model the tokenizer's end token. From here on
    `save_pretrained` and `push_to_hub` also write the tokenizer, a model card and the code with which the
    model follows the rule without this package.

    Args:
        model: A causal language model, bare or wrapped by PEFT.
        tokenizer: Its tokenizer.
        markers: Other spellings for `[CALL]`, `[SEP]` and `[RETURN]`. The tokenizer remembers them when saved.
    """
    model = unwrap(model)
    check_architecture(model.config)
    if model.get_output_embeddings() is None:
        raise ValueError(
            f"PENCIL needs a causal language model, such as AutoModelForCausalLM gives, not {type(model).__name__}."
        )
    spellings = _choose_spellings(tokenizer, markers)
    vocabulary = tokenizer.get_vocab()
    has_markers = bool(getattr(model.config, "pencil", None))
    if has_markers:
        _check_same_ids(Markers.from_config(model.config), spellings, vocabulary)
    _add_markers(tokenizer, spellings)
    if not has_markers:
        _add_embeddings(model, marker_ids(tokenizer), vocabulary)
    model.config.pencil = marker_ids(tokenizer).to_config()
    _align(model, tokenizer)
    attach_rule(model, companion_writer(model, tokenizer))


def _choose_spellings(tokenizer: PreTrainedTokenizerBase, wanted: Sequence[str] | None) -> tuple[str, ...]:
    taken = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token}
    taken.update(tokenizer.convert_ids_to_tokens(tokenizer("")["input_ids"]))
    if wanted is None:
        pairs = zip(marker_spellings(tokenizer), SPARE_SPELLINGS, strict=True)
        return tuple(spare if spelling in taken else spelling for spelling, spare in pairs)
    if len(wanted) != 3 or len(set(wanted)) != 3 or any(len(spelling) < 2 for spelling in wanted):
        raise ValueError(f"markers must be three different strings of two or more characters, not {wanted!r}.")
    if clashes := taken.intersection(wanted):
        raise ValueError(f"The tokenizer already uses {', '.join(sorted(clashes))}; choose another spelling.")
    return tuple(wanted)


def _check_same_ids(stored: Markers, spellings: tuple[str, ...], vocabulary: dict[str, int]) -> None:
    unused = count(len(vocabulary))
    ids = tuple(vocabulary[text] if text in vocabulary else next(unused) for text in spellings)
    if ids != stored:
        raise ValueError(
            f"The model's markers have the ids {tuple(stored)}, but this tokenizer's would have {ids}. "
            "Use the tokenizer that was saved with the model, and its spellings."
        )


def _add_markers(tokenizer: PreTrainedTokenizerBase, spellings: tuple[str, ...]) -> None:
    # Unlike add_special_tokens, this keeps the tokenizer's other special tokens.
    tokenizer.add_tokens([AddedToken(text, special=True, normalized=False) for text in spellings], special_tokens=True)
    if spellings != DEFAULT_SPELLINGS or SPELLINGS_KEY in tokenizer.init_kwargs:
        tokenizer.init_kwargs[SPELLINGS_KEY] = list(spellings)


@torch.no_grad()
def _add_embeddings(model: PreTrainedModel, markers: Markers, old_vocabulary: dict[str, int]) -> None:
    """Puts each new marker halfway between the average token and a related word.

    Its logit is then an average of other logits, so it is never the greedy choice until it has been trained.
    """
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    rows = layers[0].weight.shape[0]
    known = min(rows, max(old_vocabulary.values()) + 1)
    if max(markers) >= rows:  # Some tables have rows to spare, and must not shrink.
        if any(_base_layer(layer) is not layer for layer in layers):
            raise ValueError(
                "The embeddings have no rows for the markers, and an adapter wraps them. Call enable_pencil on the "
                "base model, before the adapter is added or loaded."
            )
        model.resize_token_embeddings(max(markers) + 1, mean_resizing=False)
        layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    new = {marker: index for index, marker in enumerate(markers) if marker >= known}
    for table, copies in _tables(layers, list(new)).items():
        average = table[:known].mean(dim=0, dtype=torch.float32)
        for marker, index in new.items():
            row = (average + table[old_vocabulary.get(RELATED_WORDS[index], index) % known]) / 2
            for each in (table, *copies):
                each[marker] = row
    if len(new) == len(markers) and _base_layer(layers[1]) is layers[1]:
        remember_untrained_markers(model, markers)


def _tables(layers: list[Any], rows: list[int]) -> dict[torch.Tensor, list[torch.Tensor]]:
    """The base model's tables, each with an adapter's copies of it. A copy whose `rows` differ has learned them."""
    tables: dict[torch.Tensor, list[torch.Tensor]] = {}
    for layer in layers:
        for name in ("weight", "bias"):
            if (table := getattr(_base_layer(layer), name, None)) is not None:
                copies = [getattr(each, name) for each in getattr(layer, "modules_to_save", {}).values()]
                tables.setdefault(table, []).extend(each for each in copies if torch.equal(each[rows], table[rows]))
    return tables


def _base_layer(layer: Any) -> Any:
    """The model's own layer, under any of PEFT's wrappers."""
    for name in ("token_adapter", "original_module", "base_layer"):
        layer = getattr(layer, name, layer)
    return layer


def _align(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    if context := context_limit(model.config):
        tokenizer.model_max_length = context
    # Every trace ends with the tokenizer's end token or the template's, so generation has to stop there.
    ends = token_ids(model.generation_config.eos_token_id)
    if missing := [end for end in (tokenizer.eos_token_id, end_of_turn_id(tokenizer)) if end not in (None, *ends)]:
        model.generation_config.eos_token_id = [*missing, *(end for end in ends if end < len(tokenizer))]
