"""Trains a small model on a user's own task, with settings inferred from a sample of its problems."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import cycle, islice
from os import PathLike, fspath
from pathlib import Path
from random import Random
from statistics import fmean
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..evaluation.cases import RowReader
from ..evaluation.own import TOO_FEW, check_judge
from ..solving import choose_device
from ..tasks.own import CONFIG_KEY, Check, Example, OwnTask, Row, in_mode, size_range, split_of
from ..tasks.vocabulary import tokens_in, word_tokenizer
from ..traces.contexts import check_turns
from ..traces.dry_run import DryRun, dry_run
from ..traces.text import TextEncoder
from .card import MODES, Subject, train_command
from .recipes import Recipe
from .rows import Material, WindowedRows, digest_of
from .run_folder import resume_point
from .train import fit

# Each sample ends at so many rows or tokens, whichever comes first.
VOCABULARY_SAMPLE, CHECKED_SAMPLE, VALIDATION_SAMPLE = (3000, 1_000_000), (500, 200_000), (100, 20_000)
# The share of problems that may have a word of their own. They are left out of training, and fail in evaluation.
RARE = 0.01
TOKENS_A_STEP, MOST_STEPS = 1024, 10_000
SETTINGS = (
    "steps",
    "rows",
    "layers",
    "width",
    "context",
    "learning_rate",
    "seed",
    "start_from",
    "architecture",
    "stretch",
)


def train_task(
    task: str | PathLike[str] | Example,
    output: str | PathLike[str],
    *,
    sizes: range | int | None = None,
    mode: str = "pencil",
    check: Check | None = None,
    resume: bool = False,
    workers: int | None = None,
    device: str | torch.device | None = None,
    on_plan: Callable[[Recipe, DryRun], None] = lambda recipe, survey: None,
    on_evaluation: Callable[[dict[str, Any]], None] = lambda entry: None,
    **settings: Any,
) -> PreTrainedModel:
    """`pencil train TASK.py`: checks a task's traces, and trains until it is learned or has stalled.

    Args:
        task: A file that defines `example(rng, size)`, or that function.
        output: A new folder, for the model, its tokenizer, its history and its last checkpoints.
        sizes: By default the file's `SIZES`, or else 1 to 5.
        mode: `"cot"` erases nothing, and `"answer"` has no trace.
        check: `check(row, answer)`, in place of the file's.
        on_plan: Called before training, with the settings and the `dry_run` from which they were inferred.
        on_evaluation: Called with each new entry of the history.
        settings: In place of the inferred ones: `steps` (the limit), `rows`, `layers`, `width`, `context`,
            `learning_rate`, `seed`, `start_from`, `architecture` or `stretch`.
    """
    if unknown := settings.keys() - set(SETTINGS):
        raise TypeError(f"train_task has no setting {min(unknown)!r}; choose from {', '.join(SETTINGS)}")
    own, folder, device = OwnTask.load(task, check), Path(output), choose_device(device)
    sizes = own.sizes if sizes is None else size_range(sizes)
    own.check_repeatable(sizes)
    sample = _take(_in_turn(own, sizes, mode), *VOCABULARY_SAMPLE)
    tokenizer = _tokenizer(sample)
    survey = _survey(own, _take(iter(sample), *CHECKED_SAMPLE), tokenizer)
    check_judge(own, sizes, RowReader(tokenizer, mode))

    if settings.get("start_from") is not None:
        settings["start_from"] = fspath(settings["start_from"])
    unstretched: dict[str, Any] = {"stretch": 1.0} if settings.get("architecture") == "gpt2" else {}
    recipe = replace(_inferred(own.name, sizes, mode, survey), **unstretched | settings)
    if max(survey.peak_context) > recipe.context:
        raise ValueError(f"the context is {recipe.context:,}, but some problems need {max(survey.peak_context):,}")
    recipe, checkpoint = resume_point(recipe, folder, resume)
    on_plan(recipe, survey)
    rows = OwnRows(recipe, own, tokenizer)
    validation = _take(rows.validation(), *VALIDATION_SAMPLE)
    if not validation:
        raise ValueError(TOO_FEW)
    options = {"sizes": f"{sizes[0]}-{sizes[-1]}", **({"mode": mode} if mode != "pencil" else {}), **settings}
    material = Material(
        tokenizer,
        rows,
        list(filter(None, (rows.window(Random(index), *rows.encode(row)) for index, row in enumerate(validation)))),
        digest_of(row[column] for row in sample for column in ("prompt", "completion")),
        _command(own, options),
        {CONFIG_KEY: {"mode": mode, "sizes": [sizes[0], sizes[-1]]}},
        Subject(
            f"writes the traces of its author's own task {MODES[mode]}",
            f"sizes {sizes[0]} to {sizes[-1]}",
            "With the task's file, `pencil eval MODEL --task TASK.py` measures its accuracy",
            validation[0]["prompt"],
        ),
        fmean(len(tokens_in(row["completion"])) + 1 for row in validation),
    )
    return fit(recipe, material, folder, checkpoint, workers, device, on_evaluation)


@dataclass
class OwnRows(WindowedRows):
    """The rows of a user's task."""

    recipe: Recipe
    task: OwnTask
    tokenizer: PreTrainedTokenizerBase

    def __post_init__(self) -> None:
        super().__post_init__()
        self.text = TextEncoder(self.tokenizer)

    def example(self, rng: Random, progress: float) -> tuple[list[int], list[int]] | None:
        row = self.task.row(rng, self._size(rng, progress, self.recipe.min_size))
        if split_of(row) == "train" and self._has_words(row := in_mode(row, self.recipe.mode)):
            example = self.encode(row)
            try:
                check_turns([example], self.text)
            except ValueError as error:
                raise ValueError(f"the trace for {row['prompt']!r:.200} cannot be learned: {error}") from None
            return example
        return None

    def validation(self) -> Iterator[Row]:
        """The largest problems that there are."""
        for size in range(self.recipe.max_size, self.recipe.min_size - 1, -1):
            rows = self.task.rows(Random(f"validation {size}"), size, "validation")
            yield from filter(self._has_words, (in_mode(row, self.recipe.mode) for row in rows))

    def encode(self, row: Row) -> tuple[list[int], list[int]]:
        """As the tokenizer would, but without its overhead for each row."""
        prompt, trace = ([self.ids[word] for word in tokens_in(row[column])] for column in ("prompt", "completion"))
        end = self.tokenizer.eos_token_id
        return [self.tokenizer.bos_token_id, *prompt], trace if trace[-1:] == [end] else [*trace, end]

    def _has_words(self, row: Row) -> bool:
        return self.ids.keys() >= _words(row)


def _in_turn(task: OwnTask, sizes: range, mode: str) -> Iterator[Row]:
    rng = Random("sample")
    return (in_mode(task.row(rng, size), mode) for size in cycle(reversed(sizes)))


def _take(rows: Iterator[Row], most_rows: int, most_tokens: int) -> list[Row]:
    taken, tokens = [], 0
    for row in islice(rows, most_rows):
        taken.append(row)
        tokens += len(tokens_in(row["prompt"])) + len(tokens_in(row["completion"]))
        if tokens >= most_tokens and len(taken) >= most_rows // 16:
            break
    return taken


def _words(row: Row) -> set[str]:
    return {*tokens_in(row["prompt"]), *tokens_in(row["completion"])}


def _tokenizer(sample: list[Row]) -> PreTrainedTokenizerBase:
    """Refuses a vocabulary that has no end, by how often the last rows still bring new words."""
    known: set[str] = set()
    brought = []
    for row in sample:
        brought.append(_words(row) - known)
        known |= brought[-1]
    last = brought[len(brought) * 3 // 4 :]
    if len(novel := list(filter(None, last))) > 1 + RARE * len(last):
        raise ValueError(
            f"after {len(sample) - len(last):,} problems, {len(novel) / len(last):.0%} still bring new words, such as "
            f"{min(novel[-1])!r:.40}. Words are split at spaces: put them between digits, and around punctuation"
        )
    return word_tokenizer(known)


def _survey(task: OwnTask, sample: list[Row], tokenizer: PreTrainedTokenizerBase) -> DryRun:
    try:
        survey = dry_run(sample, tokenizer)
    except ValueError as error:
        raise ValueError(f"a sample of {task.name}'s traces cannot be learned. {error}") from None
    # With a check of its own, a task may take any of several right ways.
    if survey.conflicts and not task.check:
        row, finding = next(iter(survey.conflicts.items()))
        raise ValueError(
            f"a sample of {task.name}'s traces cannot be learned. Row {row}: {finding} "
            "If either way is right, define check(row, answer)"
        )
    for finding in islice(survey.hidden_state.values(), 1):
        warnings.warn(f"{task.name} may keep state outside its text. {finding}", stacklevel=3)
    return survey


def _inferred(name: str, sizes: range, mode: str, survey: DryRun) -> Recipe:
    peak = max(survey.peak_context)
    # A window pays for reading its live context first. Short ones put more problems into a step.
    window = min(4096, max(128, 3 * peak, max(survey.generated_tokens) // 16))
    length = fmean(survey.prompt_tokens) + fmean(min(window, tokens) for tokens in survey.generated_tokens)
    return Recipe(
        name,
        steps=MOST_STEPS,
        style="own",
        mode=mode,
        min_size=sizes[0],
        max_size=sizes[-1],
        ramp=0,
        varied=0,
        window=window,
        rows=max(2, round(TOKENS_A_STEP / length)),
        architecture="neox",
        context=max(4096, 1 << (8 * peak).bit_length()),  # only a limit, which leaves room for larger problems
        until_learned=True,
        stretch=3.0,
    )


def _command(task: OwnTask, options: dict[str, Any]) -> str:
    """For the history and the card, which name no folder."""
    if "start_from" in options:
        options = options | {"start_from": Path(options["start_from"]).name}
    return train_command(task.path.name if task.path else "TASK.py", options.items())
