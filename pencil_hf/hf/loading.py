"""The rule with this package's quick paths, for a model whose config already has its markers."""

from functools import partial
from typing import Any

from transformers.activations import NewGELUActivation

from ..core import generate as core
from ..core import loader
from ..core.architecture import unwrap
from ..core.attach import attach, detach
from ..core.saving import Writer, write_code
from ..engine.engine import decode
from ..runners.architecture import check_architecture
from ..training.attention import PackedRule
from ..training.gelu import TrainingGELU, replace_gelu
from ..training.lora import AdapterCheck

generate = partial(core.generate, decode=decode)


def attach_rule(model: Any, write: Writer = write_code) -> None:
    model = unwrap(model)
    check_architecture(model.config)
    attach(model, decode, PackedRule, write)
    model.pencil_hooks.append(model.base_model.register_forward_pre_hook(AdapterCheck(model)))
    replace_gelu(model, NewGELUActivation, TrainingGELU)


def disable_pencil(model: Any) -> None:
    """Takes the rule off `model`, in place. Its markers stay, so `enable_pencil` brings it back as it was."""
    model = unwrap(model)
    detach(model)
    replace_gelu(model, TrainingGELU, NewGELUActivation)
    vars(model.generation_config).pop("pencil", None)


class PencilGenerationMixin:
    """Makes a model class of your own follow the rule whenever its config has `pencil` markers. List it first:

    ```python
    class MyModel(PencilGenerationMixin, PreTrainedModel, GenerationMixin): ...
    ```
    """

    config: Any

    def post_init(self) -> None:
        super().post_init()  # type: ignore[misc]
        if getattr(self.config, "pencil", None):
            attach_rule(self)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Generation under the rule, or with `pencil=False` the stock one."""
        return generate(*args, model=self, **kwargs)


class PencilModel(loader.PencilModel):
    """Loads a bundled model, which is always beside the package and needs no copy of the core."""

    attach = staticmethod(attach_rule)
