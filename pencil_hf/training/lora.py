"""What LoRA needs to learn the markers."""

from transformers import PreTrainedModel

from ..generation.rule import Markers


def marker_rows(model: PreTrainedModel) -> dict[str, list[int]]:
    """The markers' embeddings, tied or not, for `LoraConfig(trainable_token_indices=marker_rows(model))`."""
    markers = Markers.from_config(model.config)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    # PEFT shares the rows with a tied head by itself.
    tables = [embedding] if head.weight is embedding.weight else [embedding, head]
    return {name: list(markers) for name, module in model.named_modules() if module in tables}
