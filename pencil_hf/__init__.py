"""PENCIL for transformers: a model erases its finished thoughts as it generates."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .bundled import bundled_model
    from .enable import enable_pencil
    from .generation.cache import PencilCache
    from .generation.logits import PencilLogitsProcessor
    from .generation.mixin import PencilGenerationMixin
    from .training.collator import PencilCollator
    from .training.tokenizing import tokenize_traces
    from .training.trace import Trace

# Names load on first use, so that `pencil --help` does not wait for torch.
_MODULES = {
    "PencilCache": ".generation.cache",
    "PencilCollator": ".training.collator",
    "PencilGenerationMixin": ".generation.mixin",
    "PencilLogitsProcessor": ".generation.logits",
    "Trace": ".training.trace",
    "bundled_model": ".bundled",
    "enable_pencil": ".enable",
    "tokenize_traces": ".training.tokenizing",
}

__all__ = [
    "PencilCache",
    "PencilCollator",
    "PencilGenerationMixin",
    "PencilLogitsProcessor",
    "Trace",
    "bundled_model",
    "enable_pencil",
    "tokenize_traces",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)
