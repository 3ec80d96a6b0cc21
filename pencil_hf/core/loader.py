"""What a saved model's `auto_map` names. With `trust_remote_code=True`, `AutoModelForCausalLM` loads through it."""

from typing import Any

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from .attach import attach
from .internals import from_config
from .saving import OWN_CLASS

HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "token")


class PencilModel:
    """Builds the model's own class and attaches the rule.

    A subclass would count as custom code, for which transformers skips its conversions of checkpoints.
    """

    attach: Any = staticmethod(attach)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any) -> None:
        """Saving is `attach`'s job."""

    @classmethod
    def from_pretrained(cls, path: Any, *args: Any, config: Any, **kwargs: Any) -> Any:
        loaded = _architecture(path, config, kwargs).from_pretrained(path, *args, config=config, **kwargs)
        cls.attach(loaded[0] if kwargs.get("output_loading_info") else loaded)
        return loaded

    @classmethod
    def _from_config(cls, config: Any, **kwargs: Any) -> Any:
        cls.attach(model := from_config(_architecture(config.name_or_path, config, kwargs), config, **kwargs))
        return model


def _architecture(path: Any, config: Any, kwargs: dict[str, Any]) -> Any:
    """The class that the model had when it was saved."""
    if OWN_CLASS not in config.auto_map:
        saved = getattr(transformers, config.architectures[0], None) if config.architectures else None
        return saved or transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    hub = {name: kwargs[name] for name in HUB_ARGUMENTS if name in kwargs}
    own = get_class_from_dynamic_module(config.auto_map[OWN_CLASS], path, **hub)
    own.register_for_auto_class("AutoModelForCausalLM")
    return own
