"""An auxiliary loss on the steps that a trace leaves unwritten, which a small model is otherwise slow to find."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from transformers import PreTrainedTokenizerBase
from transformers.loss.loss_utils import ForCausalLMLoss

from ..tasks.task import Hints


@dataclass
class LossWithHints:
    """`Trainer`'s `compute_loss_func`: the usual loss, plus a logistic one for each hint.

    A hint is read from the logit of `True` less that of `False`, where neither comes next. So the model needs no
    further weights, and its trace stays the same.
    """

    hints: Hints
    tokenizer: PreTrainedTokenizerBase

    def __call__(self, outputs: Any, labels: torch.Tensor, num_items_in_batch: torch.Tensor) -> torch.Tensor:
        words = {index: word for word, index in self.tokenizer.get_vocab().items()}
        logits = outputs.logits.flatten(0, 1)
        loss = ForCausalLMLoss(outputs.logits, labels, logits.shape[-1], num_items_in_batch)
        hints = dict(self.hints([words.get(label, "") for label in labels.flatten().tolist()]))
        true, false = logits[list(hints)][:, self.tokenizer.convert_tokens_to_ids(["True", "False"])].float().T
        truths = true.new_tensor(list(hints.values()))
        return loss + binary_cross_entropy_with_logits(true - false, truths, reduction="sum") / num_items_in_batch
