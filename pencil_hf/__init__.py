"""PENCIL for transformers: a model erases its finished thoughts as it generates."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .bundled import bundled_model
    from .enable import enable_pencil
    from .generation.cache import PencilCache
    from .generation.logits import PencilLogitsProcessor
    from .generation.mixin import PencilGenerationMixin
    from .hub import describe_model
    from .tasks.vocabulary import word_tokenizer
    from .training.collator import PencilCollator
    from .training.dry_run import dry_run
    from .training.lora import marker_rows
    from .training.markers import escape
    from .training.recursion import tail_call, think, traced
    from .training.small_model import muon, small_gpt2
    from .training.tokenizing import tokenize_traces
    from .training.trace import Trace
    from .viewer.live import LiveView
    from .viewer.page import view

# Names load on first use, so that `pencil --help` does not wait for torch.
_MODULES = {
    "LiveView": ".viewer.live",
    "PencilCache": ".generation.cache",
    "PencilCollator": ".training.collator",
    "PencilGenerationMixin": ".generation.mixin",
    "PencilLogitsProcessor": ".generation.logits",
    "Trace": ".training.trace",
    "bundled_model": ".bundled",
    "describe_model": ".hub",
    "dry_run": ".training.dry_run",
    "enable_pencil": ".enable",
    "escape": ".training.markers",
    "marker_rows": ".training.lora",
    "muon": ".training.small_model",
    "small_gpt2": ".training.small_model",
    "tail_call": ".training.recursion",
    "think": ".training.recursion",
    "tokenize_traces": ".training.tokenizing",
    "traced": ".training.recursion",
    "view": ".viewer.page",
    "word_tokenizer": ".tasks.vocabulary",
}

__all__ = [
    "LiveView",
    "PencilCache",
    "PencilCollator",
    "PencilGenerationMixin",
    "PencilLogitsProcessor",
    "Trace",
    "bundled_model",
    "describe_model",
    "dry_run",
    "enable_pencil",
    "escape",
    "marker_rows",
    "muon",
    "small_gpt2",
    "tail_call",
    "think",
    "tokenize_traces",
    "traced",
    "view",
    "word_tokenizer",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)
