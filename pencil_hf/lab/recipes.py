"""Named recipes: everything that decides a training run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Recipe:
    """A model, its data and its schedule.

    Attributes:
        min_size, max_size: The sizes of the problems. The largest size grows over the first `ramp` of the steps.
        varied: The share of problems from the wider distribution; the rest are from the paper's.
        window: The most supervised tokens in a row. A row is one window, drawn at random, of one fresh problem.
        rows: Rows in a step.
        architecture: `"gpt2"`, with seeded positions and Muon, or `"rotary"`, a GPT-NeoX with AdamW as in the paper.
        start_from: A model to continue from: a folder, or the name of a bundled one.
    """

    task: str
    steps: int
    style: str = "stepwise"
    mode: str = "pencil"
    min_size: int = 3
    max_size: int = 10
    ramp: float = 0.4
    varied: float = 0.5
    window: int = 1024
    rows: int = 3
    architecture: str = "gpt2"
    layers: int = 3
    width: int = 128
    heads: int = 4
    context: int = 2048
    learning_rate: float = 3e-3
    start_from: str | None = None
    seed: int = 0


RECIPES = {
    "sat": Recipe("sat", steps=10_000, min_size=1, max_size=20, ramp=0.25),
    "puzzle": Recipe("puzzle", steps=10_000, min_size=1, max_size=5, ramp=0.15, varied=0.6),
}
