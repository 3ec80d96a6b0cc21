"""The padding-free data collator."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..core.architecture import context_limit
from ..core.attach import is_attached
from ..core.markers import marker_ids
from .packing import UNSUPERVISED, cut_into_windows


class PencilCollator:
    """Lays a batch's rows end to end, without padding. An enabled model knows where each starts by its `position_ids`.

    Any other collator gives the same loss. This one spares the LM head the padding, and checks the traces.

    Args:
        tokenizer: Knows the markers, as after `enable_pencil`. It needs no pad token.
        model: It must be enabled, and its context limits the rows'. It is not changed.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, model: PreTrainedModel) -> None:
        if not is_attached(model):
            raise ValueError("This model does not follow the rule. Call enable_pencil(model, tokenizer) first.")
        self.tokenizer = tokenizer  # Trainer saves it with each checkpoint
        self.markers = marker_ids(tokenizer)
        self.max_context = context_limit(model.config)
        self.replicas = _data_parallel_replicas()

    def __call__(self, examples: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        rows: list[list[np.ndarray]] = [[] for _ in range(self.replicas)]
        lengths = [0] * self.replicas
        for index, example in enumerate(examples):
            try:
                columns = self._columns(example)
            except ValueError as error:
                raise ValueError(f"Row {index} of the batch: {error}.") from None
            shortest = lengths.index(min(lengths))
            rows[shortest].append(columns)
            lengths[shortest] += columns.shape[1]
        batch = np.zeros((4, self.replicas, max(lengths)), dtype=np.int64)
        batch[1] = UNSUPERVISED
        batch[3, :, 0] = 1  # A replica that gets no example still reads a token.
        for number, (row, length) in enumerate(zip(rows, lengths, strict=True)):
            if row:
                batch[:, number, :length] = np.concatenate(row, axis=1)
        return dict(
            zip(("input_ids", "labels", "position_ids", "attention_mask"), torch.from_numpy(batch), strict=True)
        )

    def _columns(self, example: Mapping[str, Any]) -> np.ndarray:
        if "input_ids" not in example or "labels" not in example:
            raise ValueError("it needs 'input_ids' and 'labels': pass the data through tokenize_traces")
        ids, labels = _as_list(example["input_ids"]), _as_list(example["labels"])
        if "seq_lengths" in example and sum(example["seq_lengths"]) != len(ids):
            raise ValueError("it was cut after tokenize_traces. With TRL, set SFTConfig(max_length=None)")
        if 0 in example.get("attention_mask", ()):
            raise ValueError("it is padded, and its padding would be read as text. Give rows without padding")
        for _ in cut_into_windows(ids, labels, self.markers, window=max(len(ids), 1), max_context=self.max_context):
            pass
        # The first label would be asked of the row before.
        return np.stack([ids, [UNSUPERVISED, *labels[1:]], np.arange(len(ids)), np.ones(len(ids), dtype=np.int64)])


def _data_parallel_replicas() -> int:
    """With several GPUs and no launcher, `Trainer` gives each a part of the batch, and counts on each getting one."""
    return 1 if "LOCAL_RANK" in os.environ else max(torch.cuda.device_count(), 1)


def _as_list(values: Any) -> list[int]:
    return values.tolist() if hasattr(values, "tolist") else values
