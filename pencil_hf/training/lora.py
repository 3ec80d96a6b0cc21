"""What LoRA needs to learn the markers."""

from typing import Any

import torch
from transformers import PreTrainedModel

from ..core.rule import Markers


def marker_rows(model: PreTrainedModel) -> dict[str, list[int]]:
    """The markers' embeddings, tied or not, for `LoraConfig(trainable_token_indices=marker_rows(model))`."""
    markers = Markers.from_config(model.config)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    # PEFT shares the rows with a tied head by itself.
    tables = [embedding] if head.weight is embedding.weight else [embedding, head]
    return {name: list(markers) for name, module in model.named_modules() if module in tables}


def remember_untrained_markers(model: PreTrainedModel, markers: Markers) -> None:
    """Notes the new markers' output rows: while they stay as they are, greedy decoding cannot choose a marker."""
    model.pencil_untrained_rows = _output_rows(model, markers)


class AdapterCheck:
    """A hook that waits for training, because a trainer may add LoRA after the model was enabled."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model

    def __call__(self, module: torch.nn.Module, inputs: Any) -> None:
        model, head = self.model, self.model.get_output_embeddings()
        if hasattr(head, "token_adapter"):
            # TRL reads the head's bias, which PEFT's wrapper for trainable rows does not pass on.
            vars(head).setdefault("bias", head.token_adapter.get_base_layer().bias)
        is_training = module.training and torch.is_grad_enabled() and hasattr(model, "pencil_untrained_rows")
        if is_training and not _learns(head) and _learns(model) and _are_untrained(model):
            raise ValueError(
                "The markers are new and their output embeddings are frozen, so the model could never write one. "
                "With LoRA, pass LoraConfig(..., trainable_token_indices=pencil_hf.marker_rows(model))."
            )


def _learns(module: torch.nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _are_untrained(model: PreTrainedModel) -> bool:
    rows = _output_rows(model, Markers.from_config(model.config))
    before = model.pencil_untrained_rows
    return rows is None or before is None or torch.equal(before, rows)


def _output_rows(model: PreTrainedModel, markers: Markers) -> torch.Tensor | None:
    """`None` if they are sharded or offloaded."""
    weight = model.get_output_embeddings().weight.detach()
    is_here = type(weight) is torch.Tensor and weight.ndim == 2 and not weight.is_meta
    return weight[list(markers)].to("cpu", torch.bfloat16) if is_here else None
