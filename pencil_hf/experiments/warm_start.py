"""Starts a model from the weights of another, whose vocabulary and context may differ."""

from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from ..bundled import load_model
from .history import read_history

POSITIONS = "transformer.wpe.weight"


@torch.no_grad()
def start_from(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, source: str) -> list[dict[str, Any]]:
    """Gives `model` the weights of `source`, word by word, and returns the history behind them."""
    earlier = load_model(source)
    old_ids, new_ids = AutoTokenizer.from_pretrained(earlier.name_or_path).get_vocab(), tokenizer.get_vocab()
    shared = sorted(old_ids.keys() & new_ids.keys())
    tables = {id(model.get_input_embeddings().weight), id(model.get_output_embeddings().weight)}
    old_weights, new_weights = dict(earlier.named_parameters()), dict(model.named_parameters())
    for name, weight in new_weights.items():
        old, by_row = old_weights.get(name), id(weight) in tables or name == POSITIONS
        if old is None or len(old_weights) != len(new_weights) or old.shape[by_row:] != weight.shape[by_row:]:
            raise ValueError(f"cannot start from {source}: its architecture, layers or width differ from the recipe's")
        if id(weight) in tables:
            weight.copy_(old.mean(0) + old.std(0) * torch.randn_like(weight) / 2)  # a new word resembles the old ones
            weight[[new_ids[word] for word in shared]] = old[[old_ids[word] for word in shared]].to(weight.dtype)
        else:
            weight[: len(old)] = old[: len(weight)]
    return read_history(earlier.name_or_path)
