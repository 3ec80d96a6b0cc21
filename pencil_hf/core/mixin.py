"""Two ways to give a model `generate(..., pencil=True)`."""

from functools import partial
from typing import Any

from .generate import generate

__all__ = ["PencilGenerationMixin", "attach_generate", "generate"]


class PencilGenerationMixin:
    """Adds `generate(..., pencil=True)` to a model class whose config has `pencil` markers. List it first:

    ```python
    class MyModel(PencilGenerationMixin, PreTrainedModel, GenerationMixin): ...
    ```
    """

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """The stock `generate`, or with `pencil=True` generation under the rule. See `generation.generate`."""
        return generate(*args, model=self, **kwargs)


def attach_generate(model: Any) -> None:
    """Gives one instance of a stock class the same `generate`, in place."""
    if hasattr(model, "get_base_model"):
        model = model.get_base_model()
    if not isinstance(model, PencilGenerationMixin):
        # A partial follows the model through deepcopy and pickle. A bound method would not.
        model.generate = partial(generate, model=model)
