"""PENCIL for transformers: a model erases its finished thoughts as it generates."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .bundled import bundled_model
    from .core.markers import escape
    from .core.rule import reduce
    from .engine.engine import Engine
    from .evaluation import evaluate
    from .evaluation.own import evaluate_task
    from .experiments.own_training import train_task
    from .hf.cache import PencilCache
    from .hf.enable import enable_pencil
    from .hf.grpo import PencilGRPOTrainer as PencilGRPOTrainer
    from .hf.hub import describe_model
    from .hf.loading import PencilGenerationMixin, disable_pencil
    from .hf.logits import PencilLogitsProcessor
    from .tasks.vocabulary import word_tokenizer
    from .traces.chat import chat_prompt_ids
    from .traces.converting import convert_cot
    from .traces.dry_run import dry_run
    from .traces.recursion import tail_call, think, traced
    from .traces.summarizers import EndpointSummarizer, ModelSummarizer
    from .traces.tokenizing import tokenize_traces
    from .traces.trace import Trace
    from .training.collator import PencilCollator
    from .training.lora import marker_rows
    from .training.muon import muon
    from .training.precision import has_fast_bfloat16
    from .training.rewards import ShortContextReward
    from .training.small_model import small_gpt2
    from .viewer.live import LiveView
    from .viewer.page import view

# Names load on first use, so that `pencil --help` does not wait for torch.
_MODULES = {
    "EndpointSummarizer": ".traces.summarizers",
    "Engine": ".engine.engine",
    "LiveView": ".viewer.live",
    "ModelSummarizer": ".traces.summarizers",
    "PencilCache": ".hf.cache",
    "PencilCollator": ".training.collator",
    "PencilGRPOTrainer": ".hf.grpo",
    "PencilGenerationMixin": ".hf.loading",
    "PencilLogitsProcessor": ".hf.logits",
    "ShortContextReward": ".training.rewards",
    "Trace": ".traces.trace",
    "bundled_model": ".bundled",
    "chat_prompt_ids": ".traces.chat",
    "convert_cot": ".traces.converting",
    "describe_model": ".hf.hub",
    "disable_pencil": ".hf.loading",
    "dry_run": ".traces.dry_run",
    "enable_pencil": ".hf.enable",
    "escape": ".core.markers",
    "evaluate": ".evaluation",
    "evaluate_task": ".evaluation.own",
    "has_fast_bfloat16": ".training.precision",
    "marker_rows": ".training.lora",
    "muon": ".training.muon",
    "reduce": ".core.rule",
    "small_gpt2": ".training.small_model",
    "tail_call": ".traces.recursion",
    "think": ".traces.recursion",
    "tokenize_traces": ".traces.tokenizing",
    "traced": ".traces.recursion",
    "train_task": ".experiments.own_training",
    "view": ".viewer.page",
    "word_tokenizer": ".tasks.vocabulary",
}

# Without PencilGRPOTrainer, so that `import *` needs no extra.
__all__ = [
    "EndpointSummarizer",
    "Engine",
    "LiveView",
    "ModelSummarizer",
    "PencilCache",
    "PencilCollator",
    "PencilGenerationMixin",
    "PencilLogitsProcessor",
    "ShortContextReward",
    "Trace",
    "bundled_model",
    "chat_prompt_ids",
    "convert_cot",
    "describe_model",
    "disable_pencil",
    "dry_run",
    "enable_pencil",
    "escape",
    "evaluate",
    "evaluate_task",
    "has_fast_bfloat16",
    "marker_rows",
    "muon",
    "reduce",
    "small_gpt2",
    "tail_call",
    "think",
    "tokenize_traces",
    "traced",
    "train_task",
    "view",
    "word_tokenizer",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name], __name__), name)
