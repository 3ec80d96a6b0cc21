"""`dry_run`: what a data set of traces will ask of a model, before any training."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import median_low
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..core.rule import replay
from .encoding import TraceEncoder
from .tokenizing import naming_the_row, windows


@dataclass
class DryRun:
    """Lengths in tokens, one entry for each trace. Printing it gives a summary.

    Attributes:
        generated_tokens: What the model has to write, the end token included; `max_new_tokens` must cover it.
        peak_context: The longest live context, as `generate` reports it.
        cot_context: The context that chain of thought would need: the prompt and the whole trace.
        too_long: The rows that `tokenize_traces` would refuse for outgrowing `max_context`.
    """

    max_context: int
    prompt_tokens: list[int] = field(default_factory=list, repr=False)
    generated_tokens: list[int] = field(default_factory=list, repr=False)
    reductions: list[int] = field(default_factory=list, repr=False)
    peak_context: list[int] = field(default_factory=list, repr=False)
    cot_context: list[int] = field(default_factory=list, repr=False)
    too_long: list[int] = field(default_factory=list)

    @property
    def saving(self) -> float:
        """How many times shorter the context is that holds every trace, than it is with chain of thought."""
        return max(self.cot_context) / max(self.peak_context)

    def __str__(self) -> str:
        columns = {
            "prompt tokens": self.prompt_tokens,
            "generated tokens": self.generated_tokens,
            "reductions": self.reductions,
            "peak context": self.peak_context,
            "context with CoT": self.cot_context,
        }
        lines = [f"{f'{len(self.reductions):,} traces':<18}{'least':>11}{'median':>11}{'most':>11}"]
        for name, values in columns.items():
            lines.append(f"{name:<18}{min(values):>11,}{median_low(values):>11,}{max(values):>11,}")
        lines.append(f"Chain of thought needs {self.saving:.1f} times the context.")
        if self.too_long:
            lines.append(
                f"Too long for a context of {self.max_context:,}: {len(self.too_long):,}, first row {self.too_long[0]}."
            )
        return "\n".join(lines)


def dry_run(
    dataset: Iterable[Mapping[str, Any]], tokenizer: PreTrainedTokenizerBase, *, max_context: int | None = None
) -> DryRun:
    """Measures every trace without a model. A malformed one raises `ValueError` with its row and the cause.

    Args:
        dataset: One split, or any rows of the form that `tokenize_traces` takes. Of an endless stream, `.take(n)`.
        tokenizer: Knows the markers, as after `enable_pencil`.
        max_context: The model's context length. By default `tokenizer.model_max_length`.
    """
    if isinstance(dataset, Mapping):
        raise ValueError(f"dry_run takes one split, but was given a dict of {', '.join(map(str, dataset))}.")
    encode = TraceEncoder(tokenizer)
    report = DryRun(tokenizer.model_max_length if max_context is None else max_context)
    for index, row in enumerate(dataset):
        with naming_the_row(index):
            for prompt, trace in encode(row):
                windows(prompt, trace, encode.markers, len(trace), None)  # raises if the trace is malformed
                run = replay(prompt, trace, encode.markers)
                report.prompt_tokens.append(len(prompt))
                report.generated_tokens.append(len(trace))
                report.reductions.append(run.reductions)
                report.peak_context.append(run.peak_context)
                report.cot_context.append(len(prompt) + len(trace))
                # The token at the peak, a [RETURN] or the end token, is written but never read.
                if run.peak_context - 1 > report.max_context:
                    report.too_long.append(index)
    if not report.reductions:
        raise ValueError("The data set is empty.")
    return report
