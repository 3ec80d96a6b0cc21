"""`enable_pencil`: prepares a stock model and its tokenizer."""

from collections.abc import Sequence
from itertools import count

import torch
from tokenizers import AddedToken
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..core.markers import DEFAULT_SPELLINGS, SPELLINGS_KEY, marker_ids, marker_spellings
from ..core.mixin import attach_generate
from ..core.rule import Markers
from ..core.support import check_architecture, context_limit
from ..training.lora import remember_untrained_markers
from .hub import make_shareable

# For a tokenizer that already uses one of the default spellings, as BERT's does [SEP].
SPARE_SPELLINGS = ("[PENCIL_CALL]", "[PENCIL_SEP]", "[PENCIL_RETURN]")
RELATED_WORDS = ("call", "answer", "return")


def enable_pencil(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, *, markers: Sequence[str] | None = None
) -> None:
    """Makes `model.generate(..., pencil=True)` work, in place. Safe to call twice.

    Markers that the tokenizer lacks are added, with embeddings that leave the model's greedy output unchanged. The
    tokenizer learns the model's context length, and the model the tokenizer's end token. From here on
    `save_pretrained` and `push_to_hub` also write the tokenizer, a model card and the code with which others
    generate without this package.

    Args:
        model: A causal language model, bare or wrapped by PEFT.
        tokenizer: Its tokenizer.
        markers: Other spellings for `[CALL]`, `[SEP]` and `[RETURN]`. The tokenizer remembers them when saved.
    """
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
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
    attach_generate(model)
    make_shareable(model, tokenizer)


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
    rows = model.get_input_embeddings().weight.shape[0]
    known = min(rows, max(old_vocabulary.values()) + 1)
    if max(markers) >= rows:  # Some tables have rows to spare, and must not shrink.
        model.resize_token_embeddings(max(markers) + 1, mean_resizing=False)
    head = model.get_output_embeddings()
    bias = [head.bias] if getattr(head, "bias", None) is not None else []
    for table in {model.get_input_embeddings().weight, head.weight, *bias}:
        average = table[:known].mean(dim=0, dtype=torch.float32)
        for index, (marker, word) in enumerate(zip(markers, RELATED_WORDS, strict=True)):
            if marker >= known:
                table[marker] = (average + table[old_vocabulary.get(word, index) % known]) / 2
    if min(markers) >= known:
        remember_untrained_markers(model, markers)


def _align(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    if context := context_limit(model.config):
        tokenizer.model_max_length = context
    # Every trace ends with the tokenizer's end token, so generation has to stop there.
    ends = model.generation_config.eos_token_id
    ends = [ends] if isinstance(ends, int) else list(ends or ())
    if tokenizer.eos_token_id is not None and tokenizer.eos_token_id not in ends:
        model.generation_config.eos_token_id = [tokenizer.eos_token_id, *(end for end in ends if end < len(tokenizer))]
