"""What LoRA needs to learn the markers."""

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


def refuse_frozen_markers(model: PreTrainedModel) -> None:
    """Makes the first training step raise if the markers are new and cannot learn."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if hasattr(model, "pencil_untrained_rows"):
        _FirstStepCheck(model)


def _output_rows(model: PreTrainedModel, markers: Markers) -> torch.Tensor:
    return model.get_output_embeddings().weight.detach()[list(markers)].to("cpu", torch.bfloat16)


class _FirstStepCheck:
    """Waits for training to start, because a trainer may add LoRA after the collator was made."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.untrained = torch.equal(
            model.pencil_untrained_rows, _output_rows(model, Markers.from_config(model.config))
        )
        self.hook = model.base_model.register_forward_pre_hook(self)

    def __call__(self, module: torch.nn.Module, inputs: tuple[object, ...]) -> None:
        if not module.training:
            return
        head = self.model.get_output_embeddings()
        if self.untrained and not any(parameter.requires_grad for parameter in head.parameters()):
            raise ValueError(
                "The markers are new and their output embeddings are frozen, so the model could never write one. "
                "With LoRA, pass LoraConfig(..., trainable_token_indices=pencil_hf.marker_rows(model))."
            )
        if hasattr(head, "token_adapter"):
            # TRL reads the head's bias, which PEFT's wrapper for trainable rows does not pass on.
            vars(head)["bias"] = head.token_adapter.get_base_layer().bias
        self.hook.remove()
