"""A recipe's rows for `Trainer`: made on demand, or read from a file."""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from hashlib import sha256
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedTokenizerBase

from ..core.markers import CALL, RETURN, marker_ids
from ..tasks.setting import Setting
from ..tasks.vocabulary import word_tokenizer, words_in
from ..training.packing import UNSUPERVISED, cut_into_windows
from .problems import draw, fingerprint, is_test
from .recipes import Recipe
from .records import problem_of, read_problems, read_records, trace_of

TEST_ROWS = 32
ATTEMPTS = 1000


class FreshRows(torch.utils.data.Dataset):
    """Row `i` is one window of a fresh problem, and depends only on the recipe and `i`, so resuming is exact."""

    def __init__(
        self,
        recipe: Recipe,
        setting: Setting,
        tokenizer: PreTrainedTokenizerBase,
        *,
        test: bool = False,
        excluded: Collection[str] = (),
    ) -> None:
        self.recipe, self.setting, self.test, self.excluded = recipe, setting, test, excluded
        self.ids, self.markers = tokenizer.get_vocab(), marker_ids(tokenizer)
        self.processes = int(os.environ.get("WORLD_SIZE", "1"))

    def __len__(self) -> int:
        return self.recipe.steps * self.recipe.rows * self.processes

    def __getitem__(self, index: int) -> dict[str, list[int]]:
        recipe, task = self.recipe, self.setting.problems
        rng = Random(f"{recipe.seed} {index}")
        for _ in range(ATTEMPTS):
            size = self._size(rng, progress=index / len(self))
            varied = size < task.paper_sizes.start or rng.random() < recipe.varied
            problem = draw(task, rng, size, varied=varied, test=self.test, excluded=self.excluded)
            prompt = [self.ids[word] for word in self.setting.prompt(problem)]
            completion = [self.ids[word] for word in self.setting.completion(problem)]
            if row := self._window(rng, prompt, completion):
                return row
        raise ValueError(f"a context of {recipe.context} tokens is too short for these problems")

    def _size(self, rng: Random, progress: float) -> int:
        recipe = self.recipe
        first = min(recipe.max_size, max(recipe.min_size, self.setting.problems.paper_sizes.start))
        grown = min(1.0, progress / recipe.ramp) if recipe.ramp else 1.0
        largest = first + round((recipe.max_size - first) * grown**2)
        if recipe.largest and rng.random() < recipe.largest:
            return largest
        # Large problems hold every step of the small ones and more, so they come up more often.
        return max(rng.randint(recipe.min_size, largest), rng.randint(recipe.min_size, largest))

    def _window(self, rng: Random, prompt: list[int], completion: list[int]) -> dict[str, list[int]] | None:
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
            windows.pop()
        return rng.choice(windows) if windows else None


class Material(NamedTuple):
    tokenizer: PreTrainedTokenizerBase
    train_rows: Any
    test_rows: Any
    digest: str  # of the traces or the excluded problems, which decide the run as the recipe does
    fits_setting: bool = True  # False for a file in other words, whose model could not read our prompts


def fresh_material(recipe: Recipe, setting: Setting, exclude: Collection[Path]) -> Material:
    task, tokenizer = setting.problems, setting.new_tokenizer()
    # A size that the task does not have fails here, and not when the ramp gets there.
    draw(task, Random(0), max(recipe.max_size, task.paper_sizes.start), varied=False, test=False)
    excluded = set()
    for problem in (problem for file in exclude for problem in read_problems(file, task)):
        with suppress(ValueError):  # too large ever to be drawn
            excluded.add(fingerprint(task, problem))
    test_rows = FreshRows(replace(recipe, steps=TEST_ROWS, rows=1, ramp=0), setting, tokenizer, test=True)
    return Material(
        tokenizer,
        FreshRows(recipe, setting, tokenizer, excluded=excluded),
        [test_rows[index] for index in range(TEST_ROWS)],
        _digest(sorted(excluded)),
    )


def saved_material(recipe: Recipe, setting: Setting) -> Material:
    """The traces in `recipe.data`. The first few are held out, with any others that have the same prompts."""
    from ..traces.tokenizing import tokenize_traces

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
    try:
        rows = tokenize(traces)
    except ValueError as error:
        raise ValueError(f"{recipe.data}: {error}") from None
    test_rows = tokenize([trace for trace in traces if trace["prompt"] in held_out])
    tested = set(map(tuple, test_rows["input_ids"]))
    train_rows = rows.select([index for index, ids in enumerate(rows["input_ids"]) if tuple(ids) not in tested])
    test_rows = test_rows.take(min(TEST_ROWS, len(test_rows)))
    return Material(tokenizer, train_rows, test_rows, _digest(texts), fits_setting=not new)


def _training_trace(setting: Setting, record: dict[str, Any]) -> dict[str, str]:
    """A line from `pencil data` says what problem it holds, so it can be checked against the recipe."""
    trace = trace_of(record)
    if record.keys() >= {"size", "problem"}:
        problem = problem_of(record, setting.problems)
        if trace["prompt"] != " ".join(setting.prompt(problem)[1:]):
            raise ValueError(f"the recipe is for {setting.task} in the {setting.style} style, and this trace is not")
        if is_test(fingerprint(setting.problems, problem)):
            raise ValueError("a test problem, as from `pencil data --test`, which training must not see")
    return trace


def _mode_of(completions: list[str]) -> str:
    if any(RETURN in completion for completion in completions):
        return "pencil"
    return "cot" if any(CALL in completion for completion in completions) else "answer"


def _digest(texts: Iterable[str]) -> str:
    digest = sha256()
    for text in texts:
        digest.update(text.encode() + b"\0")
    return digest.hexdigest()
