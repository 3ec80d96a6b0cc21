"""A recipe's rows for `Trainer`: made on demand, or read from a file."""

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from math import inf
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from ..core.markers import CALL, RETURN, marker_ids
from ..tasks.setting import Setting
from ..tasks.task import TraceTooLongError, is_test
from ..tasks.vocabulary import word_tokenizer, words_in
from ..training.packing import UNSUPERVISED, cut_into_windows
from .card import Subject, command_for, subject_of
from .problems import TooFewProblemsError, draw
from .recipes import Recipe
from .records import problem_of, read_problems, read_records, trace_of
lazy from ..traces.tokenizing import tokenize_traces

TEST_ROWS = 32
ATTEMPTS = 1000
# A row is one window of a trace, so writing out a longer one would take more time than learning from it.
MAX_VARIED_TOKENS = 100_000


class WindowedRows(torch.utils.data.Dataset):
    """Row `i` is one window of a fresh problem, and depends only on the fields and `i`, so resuming is exact."""

    recipe: Recipe
    tokenizer: PreTrainedTokenizerBase

    def __post_init__(self) -> None:
        self.ids, self.markers = self.tokenizer.get_vocab(), marker_ids(self.tokenizer)
        self.processes = int(os.environ.get("WORLD_SIZE", "1"))

    def example(self, rng: Random, progress: float) -> tuple[list[int], list[int]] | None:
        """The ids of a prompt and of its trace; `None` to draw again."""
        raise NotImplementedError

    def __len__(self) -> int:
        return self.recipe.steps * self.recipe.rows * self.processes

    def __getitem__(self, index: int) -> dict[str, list[int]]:
        rng = Random(f"{self.recipe.seed} {index}")
        for _ in range(ATTEMPTS):
            if (example := self.example(rng, index / len(self))) and (row := self.window(rng, *example)):
                return row
        raise ValueError(f"a context of {self.recipe.context} tokens is too short for these problems")

    def _size(self, rng: Random, progress: float, first: int) -> int:
        """The largest size grows from `first`."""
        recipe = self.recipe
        first = min(recipe.max_size, max(recipe.min_size, first))
        grown = min(1.0, progress / recipe.ramp) if recipe.ramp else 1.0
        largest = first + round((recipe.max_size - first) * grown**2)
        if recipe.largest and rng.random() < recipe.largest:
            return largest
        # Large problems hold every step of the small ones and more, so they come up more often.
        return max(rng.randint(recipe.min_size, largest), rng.randint(recipe.min_size, largest))

    def window(self, rng: Random, prompt: list[int], completion: list[int]) -> dict[str, list[int]] | None:
        """A random window among those that come before the context overflows, if it ever does."""
        recipe, windows = self.recipe, []
        labels = [UNSUPERVISED] * len(prompt) + completion
        cuts = cut_into_windows(
            prompt + completion, labels, self.markers, window=recipe.window, max_context=recipe.context
        )
        try:
            for window in cuts:
                windows.append(window)
        except ValueError:
            del windows[-1:]
        return rng.choice(windows) if windows else None


@dataclass
class FreshRows(WindowedRows):
    """The rows of a built-in task."""

    recipe: Recipe
    setting: Setting
    tokenizer: PreTrainedTokenizerBase
    test: bool = False
    excluded: Collection[str] = ()
    shares: Mapping[str, float] | None = None  # of the kinds of varied problem; by default equal

    def example(self, rng: Random, progress: float) -> tuple[list[int], list[int]] | None:
        recipe, task = self.recipe, self.setting.problems
        past_limits = recipe.style == "stepwise"  # the paper's style has no words past them
        size = self._size(rng, progress, task.paper_sizes.start)
        varied: bool | str = size < task.paper_sizes.start or rng.random() < recipe.varied
        if varied and recipe.drill:
            varied = recipe.drill
        elif varied and self.shares:
            [varied] = rng.choices(list(self.shares), list(self.shares.values()))
        try:
            problem = draw(
                task, rng, size, varied=varied, test=self.test, excluded=self.excluded, past_limits=past_limits
            )
            words = self.setting.completion(problem, MAX_VARIED_TOKENS if varied and recipe.edition > 1 else inf)
        except TooFewProblemsError, TraceTooLongError:
            if not varied:
                raise
            return None
        prompt = self.setting.prompt(problem, past_limits=past_limits)
        return [self.ids[word] for word in prompt], [self.ids[word] for word in words]


class Material(NamedTuple):
    """What a run needs of its task.

    Attributes:
        digest: Of the traces or the excluded problems, which decide the run as the recipe does.
        config: What the model's config says of the task.
        subject: What its card says. A file of traces in other words has neither, as its model cannot read our prompts.
        trace_length: The mean tokens of a trace at the largest size, for a recipe that trains `until_learned`.
    """

    tokenizer: PreTrainedTokenizerBase
    train_rows: Any
    test_rows: Any
    digest: str
    command: str
    config: dict[str, Any]
    subject: Subject | None
    trace_length: float = 0


def fresh_material(recipe: Recipe, setting: Setting, exclude: Collection[Path]) -> Material:
    task, tokenizer = setting.problems, setting.new_tokenizer()
    if recipe.drill and recipe.drill not in task.drills:
        raise ValueError(f"edition {setting.edition} of {task.name} has no drill {recipe.drill!r}")
    # A size that the task does not have fails here, and not when the ramp gets there.
    task.styles["stepwise"].check(task.paper_problem(Random(0), max(recipe.max_size, task.paper_sizes.start)))
    excluded = set()
    for problem in (problem for file in exclude for problem in read_problems(file, task)):
        with suppress(ValueError):  # too large ever to be drawn
            excluded.add(task.fingerprint(problem))
    test_rows = FreshRows(replace(recipe, steps=TEST_ROWS, rows=1, ramp=0), setting, tokenizer, test=True)
    return Material(
        tokenizer,
        FreshRows(recipe, setting, tokenizer, excluded=excluded),
        [test_rows[index] for index in range(TEST_ROWS)],
        digest_of(sorted(excluded)),
        command_for(recipe, exclude),
        {"pencil_task": setting.to_config()},
        subject_of(recipe, setting),
    )


def saved_material(recipe: Recipe, setting: Setting) -> Material:
    """The traces in `recipe.data`. The first few are held out, with any others that have the same prompts."""
    traces = list(read_records(Path(str(recipe.data)), partial(_training_trace, setting)))
    held_out = {trace["prompt"] for trace in traces[: max(1, min(TEST_ROWS, len(traces) // 10))]}
    if all(trace["prompt"] in held_out for trace in traces):
        raise ValueError(f"{recipe.data} needs at least two different prompts: one is held out for evaluation")
    if (mode := _mode_of([trace["completion"] for trace in traces])) != setting.mode:
        raise ValueError(f"{recipe.data} is trained on as it is, so it needs --mode {mode}, not {setting.mode}")
    texts = [text for trace in traces for text in trace.values()]
    tokenizer = setting.new_tokenizer()
    known = sorted(vocabulary := tokenizer.get_vocab(), key=vocabulary.__getitem__)
    words = {word for text in texts for word in words_in(text)}
    if new := sorted(words.difference(known)):
        tokenizer = word_tokenizer([*known, *new])
    tokenize = partial(tokenize_traces, tokenizer=tokenizer, window=recipe.window, max_context=recipe.context)
    if (setting.task, setting.style, setting.edition) == ("puzzle", "paper", 1):
        tokenize = partial(tokenize, sampled=True)  # a context recurs in some of these traces, and they still train
    try:
        rows = tokenize(traces)
    except ValueError as error:
        raise ValueError(f"{recipe.data}: {error}") from None
    test_rows = tokenize([trace for trace in traces if trace["prompt"] in held_out])
    tested = set(map(tuple, test_rows["input_ids"]))
    train_rows = rows.select([index for index, ids in enumerate(rows["input_ids"]) if tuple(ids) not in tested])
    test_rows = test_rows.take(min(TEST_ROWS, len(test_rows)))
    config, subject = ({}, None) if new else ({"pencil_task": setting.to_config()}, subject_of(recipe, setting))
    return Material(tokenizer, train_rows, test_rows, digest_of(texts), command_for(recipe), config, subject)


def edition_of_data(path: Path, default: int) -> int:
    """The edition in which `pencil data` wrote a file. Other people's traces have none."""
    first = next(read_records(path, dict), {})
    return first.get("edition", 1) if first.keys() >= {"size", "problem"} else default


def _training_trace(setting: Setting, record: dict[str, Any]) -> dict[str, str]:
    """A line from `pencil data` says what problem it holds, so it can be checked against the recipe."""
    trace = trace_of(record)
    if record.keys() >= {"size", "problem"}:
        if (edition := record.get("edition", 1)) != setting.edition:
            raise ValueError(f"this trace is of edition {edition}, and the run of edition {setting.edition}")
        problem = problem_of(record, setting.problems)
        if trace["prompt"] != " ".join(setting.prompt(problem)[1:]):
            raise ValueError(f"the recipe is for {setting.task} in the {setting.style} style, and this trace is not")
        if is_test(setting.problems.fingerprint(problem)):
            raise ValueError("a test problem, as from `pencil data --test`, which training must not see")
    return trace


def _mode_of(completions: list[str]) -> str:
    if any(RETURN in completion for completion in completions):
        return "pencil"
    return "cot" if any(CALL in completion for completion in completions) else "answer"


def digest_of(texts: Iterable[str]) -> str:
    digest = sha256()
    for text in texts:
        digest.update(text.encode() + b"\0")
    return digest.hexdigest()
