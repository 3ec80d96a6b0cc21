"""Named recipes: everything that decides a training run."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ..tasks.editions import EDITION
from ..tasks.setting import Setting, choose


@dataclass(frozen=True)
class Recipe:
    """A model, its data and its schedule.

    Attributes:
        min_size, max_size: The sizes of the problems. The largest size grows over the first `ramp` of the steps.
        largest: The share of problems held at the largest size, whose words would otherwise be rare.
        varied: The share of problems from the wider distribution; the rest are from the paper's.
        window: The most supervised tokens in a row. A row is one window, drawn at random, of one fresh problem.
        rows: Rows in a step.
        architecture: `"neox"` or `"gpt2"`, with seeded heads and Muon, or `"rotary"`, with AdamW as in the paper.
        start_from: A model to continue from: a folder, or the name of a bundled one.
        data: A file of traces to train on, in place of fresh problems.
        search: Rows of each kind of problem on which `start_from` is tried first. The kinds that slip come up more.
        edition: The edition of the task.
        until_learned: Stop once the task is learned or has stalled; `steps` is then only a limit.
        stretch: The most by which a step stretches the long distances between rotary positions, at random.
        drill: One of the task's drills, from which all the varied problems then come.
        hints: Also train on truth values that the trace leaves unwritten.
    """

    task: str
    steps: int
    style: str = "stepwise"
    mode: str = "pencil"
    min_size: int = 3
    max_size: int = 10
    ramp: float = 0.4
    largest: float = 0.0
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
    data: str | None = None
    seed: int = 0
    search: int = 0
    edition: int = EDITION
    until_learned: bool = False
    stretch: float = 1.0
    drill: str | None = None
    hints: bool = False

    def __post_init__(self) -> None:
        choose("architecture", self.architecture, ("neox", "gpt2", "rotary"))
        if self.width % (2 * self.heads):
            raise ValueError(f"the width must be a multiple of {2 * self.heads}, not {self.width}")
        if self.drill and self.search:
            raise ValueError("the search shares out the varied problems, which a drill already does")
        if self.hints and not self.setting.wording.hints:
            raise ValueError(f"the {self.style} style of {self.task} has no hints")
        if self.stretch > 1 and self.architecture == "gpt2":
            raise ValueError("only rotary positions can be stretched, and gpt2 has none")
        if self.search and (self.data or not self.start_from):
            raise ValueError("the search for weak spots needs a model to start from, and fresh problems")

    @property
    def setting(self) -> Setting:
        return Setting(self.task, self.style, self.mode, self.max_size, self.edition)


def _paper(task: str, size: int, layers: int, width: int) -> Recipe:
    """The paper's traces and model, for one size; choose another with `--sizes`.

    The paper cuts contexts past 2,048 tokens from the left. Nothing is cut here, so the context is longer.
    """
    model = {"architecture": "rotary", "layers": layers, "width": width, "heads": width // 64, "context": 4096}
    data = {"style": "paper", "min_size": size, "max_size": size, "ramp": 0, "varied": 0, "window": 4096, "rows": 16}
    return Recipe(task, steps=25_000, learning_rate=1e-3, **model, **data)  # type: ignore[arg-type]


def _further(task: str, start_from: str, size: int, **settings: Any) -> Recipe:
    """A further round for a model that has learned the trace, on every kind and size of problem."""
    return Recipe(task, start_from=start_from, min_size=1, max_size=size, ramp=0, largest=0.3, varied=0.88, **settings)


# The paper's traces, for all its sizes at once, on models that one core can train.
_paper_trace = partial(Recipe, style="paper", architecture="neox", ramp=0.35, learning_rate=1.2e-3)
# Finding its place in a formula without clause numbers takes depth, and wide heads.
_PAPER_SAT = _paper_trace("sat", 8_000, varied=0, rows=1, window=4096, context=3072, layers=6, width=160, heads=2)
# On the paper's formulas alone, a model learns to call every wide clause true, and without hints to ignore `¬`.
_PAPER_QBF = _paper_trace(
    "qbf", 6_000, min_size=1, ramp=0.45, drill="false clauses", hints=True, window=512, context=1024, layers=5
)

RECIPES = {
    "sat": Recipe("sat", steps=10_000, min_size=1, max_size=20, ramp=0.25),
    # A second round on what the first met least: 20 variables, and wide clauses.
    "sat-polish": Recipe(
        "sat",
        steps=5_000,
        min_size=1,
        max_size=20,
        ramp=0,
        largest=0.3,
        varied=0.8,
        learning_rate=1e-3,
        start_from="runs/sat",
        seed=1,
    ),
    "sat-wide": _further("sat", "runs/sat-polish", 20, steps=2_000, learning_rate=1e-3, context=3072, seed=2),
    "sat-final": _further("sat", "runs/sat-wide", 20, steps=1_600, learning_rate=4e-4, context=3072, search=25, seed=3),
    # SAT and QBF share their words and most of their steps.
    "qbf": Recipe(
        "qbf", steps=4_000, min_size=1, max_size=12, ramp=0, varied=0.7, learning_rate=1.2e-3, start_from="sat"
    ),
    "qbf-final": _further("qbf", "runs/qbf", 12, steps=2_000, learning_rate=8e-4, search=20, seed=2),
    "puzzle": Recipe("puzzle", steps=10_000, min_size=1, max_size=5, ramp=0.15, varied=0.6),
    "puzzle-polish": Recipe(
        "puzzle",
        steps=4_000,
        min_size=1,
        max_size=5,
        ramp=0,
        largest=0.1,
        varied=0.6,
        rows=4,
        learning_rate=7e-4,
        start_from="runs/puzzle",
        seed=1,
    ),
    "puzzle-wide": _further("puzzle", "runs/puzzle-polish", 6, steps=4_000, learning_rate=2e-3, context=4096, seed=2),
    "puzzle-final": _further(
        "puzzle", "runs/puzzle-wide", 6, steps=2_000, learning_rate=6e-4, context=4096, search=25, seed=3
    ),
    "puzzle-crowded": replace(
        _further("puzzle", "runs/puzzle-final", 6, steps=2_000, learning_rate=4e-4, context=4096, rows=6, seed=5),
        largest=0.75,
        drill="crowded",
    ),
    "qbf-paper-trace": _PAPER_QBF,
    "qbf-paper-trace-final": replace(
        _PAPER_QBF,
        start_from="runs/qbf-paper-trace",
        steps=4_000,
        ramp=0,
        varied=0.35,
        drill="repeated literals",
        rows=4,
        window=384,
        learning_rate=5e-4,
        seed=1,
    ),
    "sat-paper-trace": _PAPER_SAT,
    "sat-paper-trace-final": replace(
        _PAPER_SAT,
        start_from="runs/sat-paper-trace",
        steps=2_800,
        ramp=0,
        varied=0.5,
        drill="like clauses",
        rows=2,
        learning_rate=7e-4,
        seed=1,
    ),
    "paper-sat": _paper("sat", size=10, layers=6, width=384),
    "paper-qbf": _paper("qbf", size=10, layers=6, width=384),
    "paper-puzzle": _paper("puzzle", size=5, layers=8, width=512),
}
