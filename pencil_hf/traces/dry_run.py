"""`dry_run`: what a data set of traces will ask of a model, before any training."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import median_low
from typing import Any

from transformers import PreTrainedTokenizerBase

from ..core.rule import replay
from .contexts import check_turns, stretches
from .encoding import TraceEncoder
from .rows import naming_the_row, rows_of
from .text import TextEncoder, UnknownWords

# Bounds the memory that comparing rows takes.
MOST_CONTEXTS = 5_000_000


@dataclass
class DryRun:
    """Lengths in tokens, one entry for each trace. Printing it gives a summary.

    Attributes:
        generated_tokens: What the model has to write, the end token included; `max_new_tokens` must cover it.
        peak_context: The longest live context, as `generate` reports it.
        cot_context: The context that chain of thought would need: the prompt and the whole trace.
        too_long: The rows that `tokenize_traces` would refuse for outgrowing `max_context`.
        conflicts: For each row that goes on differently from a live context of an earlier row, where and how. A
            greedy model can learn only one of the two.
        hidden_state: Signs, by row, that an answer depends on state which is not in the text.
    """

    max_context: int
    prompt_tokens: list[int] = field(default_factory=list, repr=False)
    generated_tokens: list[int] = field(default_factory=list, repr=False)
    reductions: list[int] = field(default_factory=list, repr=False)
    peak_context: list[int] = field(default_factory=list, repr=False)
    cot_context: list[int] = field(default_factory=list, repr=False)
    too_long: list[int] = field(default_factory=list)
    conflicts: dict[int, str] = field(default_factory=dict, repr=False)
    hidden_state: dict[int, str] = field(default_factory=dict, repr=False)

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
        for title, found in ("Conflicts", self.conflicts), ("State outside the text", self.hidden_state):
            if found:
                row, finding = next(iter(found.items()))
                lines.append(f"{title}: {len(found):,}, first row {row}. {finding}")
        return "\n".join(lines)


def dry_run(
    dataset: Iterable[Mapping[str, Any]],
    tokenizer: PreTrainedTokenizerBase,
    *,
    max_context: int | None = None,
    sampled: bool = False,
) -> DryRun:
    """Measures every trace without a model. A malformed or looping one raises `ValueError` with its row and cause.

    Args:
        dataset: One split, or any rows of the form that `tokenize_traces` takes. Of an endless stream, `.take(n)`.
        tokenizer: Knows the markers, as after `enable_pencil`.
        max_context: The model's context length. By default `tokenizer.model_max_length`.
        sampled: The traces were sampled from a model, so one context may have several next tokens.
    """
    if isinstance(dataset, Mapping):
        raise ValueError(f"dry_run takes one split, but was given a dict of {', '.join(map(str, dataset))}.")
    encode = TraceEncoder(tokenizer)
    report = DryRun(tokenizer.model_max_length if max_context is None else max_context)
    next_tokens: dict[int, tuple[int, int]] = {}
    unknown: dict[int, list[str]] = {}
    for index, row in enumerate(rows_of(dataset)):
        with naming_the_row(index):
            try:
                turns = list(encode(row))
            except UnknownWords as error:
                unknown[index] = error.words
                continue
            check_turns(turns, encode.text, sampled=sampled)
        if finding := getattr(row.get("completion"), "hidden_state", None):
            report.hidden_state[index] = finding
        for prompt, trace in turns:
            run = replay(prompt, trace, encode.markers)
            report.prompt_tokens.append(len(prompt))
            report.generated_tokens.append(len(trace))
            report.reductions.append(run.reductions)
            report.peak_context.append(run.peak_context)
            report.cot_context.append(len(prompt) + len(trace))
            # The token at the peak, a [RETURN] or the end token, is written but never read.
            if run.peak_context - 1 > report.max_context and index not in report.too_long[-1:]:
                report.too_long.append(index)
            if not sampled and (finding := _find_conflict(prompt, trace, encode.text, index, next_tokens)):
                report.conflicts.setdefault(index, finding)
    if unknown:
        with naming_the_row(min(unknown)):
            raise UnknownWords(word for words in unknown.values() for word in words)
    if not report.reductions:
        raise ValueError("The data set is empty.")
    return report


def _find_conflict(
    prompt: list[int], trace: list[int], text: TextEncoder, row: int, next_tokens: dict[int, tuple[int, int]]
) -> str | None:
    """`next_tokens` has, for the hash of each context so far, the token that followed it and the row."""
    remember = next_tokens.setdefault if len(next_tokens) < MOST_CONTEXTS else next_tokens.get
    finding = None
    for stretch in stretches(prompt, trace, text):
        for index, (context, token) in enumerate(zip(stretch.hashes, stretch.tokens, strict=True)):
            other, other_row = remember(context, (token, row))
            if other != token and not finding:
                before, here, there = map(text.tokenizer.decode, (stretch.context_at(index)[-12:], [token], [other]))
                finding = (
                    f"After the same live context, ending {before!r}, it has {here!r} and row {other_row} has "
                    f"{there!r}. What decides between them is outside the text, or has been erased."
                )
    return finding
