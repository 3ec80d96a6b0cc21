"""The data collator for `Trainer`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.activations import GELUTanh, NewGELUActivation

from ..core.markers import marker_ids
from ..core.support import check_architecture, context_limit
from ..core.twin import has_hooks
from .attention import packed_mask, use_packed_attention
from .lora import refuse_frozen_markers
from .packing import UNSUPERVISED, PackedRow


class PencilCollator:
    """Packs a batch of unreduced traces into one unpadded row, for which `model(**batch).loss` is PENCIL's loss.

    Args:
        tokenizer: Knows the markers, as after `enable_pencil`. It needs no pad token.
        model: The model to train. Its attention learns to read packed rows, and reads other inputs as before.
            GPT-2's GELU gives way to PyTorch's fused one.

    The trace `Q [CALL] t [SEP] a [RETURN] </s>`, with `Q` as its prompt, becomes:

    ```
    input_ids     Q       [CALL]  t      [SEP]  a         a     a
    position_ids  0       1       2      3      4         1     0
    shift_labels  [CALL]  t       [SEP]  a      [RETURN]  </s>  -100
    erased at     6       5       5      5      5         6     7     (carried by attention_mask)
    ```

    The last column is a spare: `labels`, which is `shift_labels` one place later, needs it for the last target.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel) -> None:
        check_architecture(model.config)
        self.tokenizer = tokenizer  # Trainer saves it with each checkpoint
        self.markers = marker_ids(tokenizer)
        self.max_context = context_limit(model.config)
        use_packed_attention(model)
        _fuse_gelu(model)
        refuse_frozen_markers(model)

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        row = PackedRow()
        for index, example in enumerate(examples):
            if "input_ids" not in example or "labels" not in example:
                raise ValueError("Each example needs 'input_ids' and 'labels': pass the data through tokenize_traces.")
            if "seq_lengths" in example and sum(example["seq_lengths"]) != len(example["input_ids"]):
                raise ValueError("A trace was cut after tokenize_traces. With TRL, set SFTConfig(max_length=None).")
            if 0 in example.get("attention_mask", ()):
                raise ValueError("A row is padded, and its padding would be read as text. Give rows without padding.")
            try:
                row.add(_as_list(example["input_ids"]), _as_list(example["labels"]), self.markers, self.max_context)
            except ValueError as error:
                raise ValueError(f"Row {index} of the batch: {error}.") from None
        row.close()
        tokens, positions, targets, erased_at = torch.from_numpy(
            np.array([row.tokens, row.positions, row.targets, row.erased_at], dtype=np.int64)
        )
        return {
            "input_ids": tokens[None],
            "position_ids": positions[None],
            "attention_mask": packed_mask(erased_at),
            "shift_labels": targets[None],
            # Models compute a loss only when given `labels`, and label smoothing reads nothing else.
            "labels": torch.cat([targets.new_full((1,), UNSUPERVISED), targets[:-1]])[None],
        }


def _fuse_gelu(model: PreTrainedModel) -> None:
    """GPT-2 spells its GELU out in eight slow operations. This is the same function in one."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is NewGELUActivation and not has_hooks(child):
                parent.register_module(name, GELUTanh().train(child.training))


def _as_list(values: Any) -> list[int]:
    return values.tolist() if hasattr(values, "tolist") else values
