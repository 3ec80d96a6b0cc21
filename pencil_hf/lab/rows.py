"""Training rows for `Trainer`, made on demand."""

from collections.abc import Collection
from random import Random

import torch
from transformers import PreTrainedTokenizerBase

from ..tasks.setting import Setting
from ..training.markers import marker_ids
from ..training.packing import UNSUPERVISED, cut_into_windows
from .problems import draw
from .recipes import Recipe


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

    def __len__(self) -> int:
        return self.recipe.steps * self.recipe.rows

    def __getitem__(self, index: int) -> dict[str, list[int]]:
        if index >= len(self):
            raise IndexError(index)
        recipe, task = self.recipe, self.setting.problems
        rng = Random(f"{recipe.seed} {index}")
        while True:
            size = self._size(rng, progress=index / len(self))
            varied = size < task.paper_sizes.start or rng.random() < recipe.varied
            problem = draw(task, rng, size, varied=varied, test=self.test, excluded=self.excluded)
            prompt = [self.ids[word] for word in self.setting.prompt(problem)]
            completion = [self.ids[word] for word in self.setting.completion(problem)]
            if row := self._window(rng, prompt, completion):
                return row

    def _size(self, rng: Random, progress: float) -> int:
        recipe = self.recipe
        first = min(recipe.max_size, max(recipe.min_size, self.setting.problems.paper_sizes.start))
        grown = min(1.0, progress / recipe.ramp) if recipe.ramp else 1.0
        largest = first + round((recipe.max_size - first) * grown**2)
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
