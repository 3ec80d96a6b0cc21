"""PENCIL for transformers: a model erases its finished thoughts as it generates."""

from typing import TYPE_CHECKING, Any

# Names load on first use, so that `pencil --help` does not wait for torch.
lazy from .bundled import bundled_model
lazy from .core.markers import escape
lazy from .core.rule import reduce
lazy from .engine.engine import Engine
lazy from .evaluation import evaluate
lazy from .evaluation.own import evaluate_task
lazy from .experiments.own_training import train_task
lazy from .hf.cache import PencilCache
lazy from .hf.enable import enable_pencil
lazy from .hf.hub import describe_model
lazy from .hf.loading import PencilGenerationMixin, disable_pencil
lazy from .hf.logits import PencilLogitsProcessor
lazy from .tasks.vocabulary import word_tokenizer
lazy from .traces.chat import chat_prompt_ids
lazy from .traces.converting import convert_cot
lazy from .traces.dry_run import dry_run
lazy from .traces.recursion import tail_call, think, traced
lazy from .traces.summarizers import EndpointSummarizer, ModelSummarizer
lazy from .traces.tokenizing import tokenize_traces
lazy from .traces.trace import Trace
lazy from .training.collator import PencilCollator
lazy from .training.lora import marker_rows
lazy from .training.muon import muon
lazy from .training.precision import has_fast_bfloat16
lazy from .training.rewards import ShortContextReward
lazy from .training.small_model import small_gpt2
lazy from .viewer.live import LiveView
lazy from .viewer.page import view

if TYPE_CHECKING:
    from .hf.grpo import PencilGRPOTrainer as PencilGRPOTrainer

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
    """`PencilGRPOTrainer` needs an extra, so it is hidden from `import *` and `help`, which load all they see."""
    if name != "PencilGRPOTrainer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .hf.grpo import PencilGRPOTrainer

    return PencilGRPOTrainer
