"""What one model is for: a task, a style of trace, a mode and a range of sizes."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from math import inf
from typing import Any

lazy from transformers import PreTrainedTokenizerBase

from ..core.markers import CALL, RETURN
from ..core.rule import DEFAULT_BUDGET
from .editions import EDITION, EDITIONS
from .task import Style, Task, TraceTooLongError
from .vocabulary import END, END_OF_PROMPT, START, surviving, word_tokenizer

MAX_REFERENCE_TOKENS = 2 * DEFAULT_BUDGET
MODES = ("pencil", "cot", "answer")
# Chain of thought writes this word in the place of [RETURN], so nothing is erased.
PLAIN_RETURN = "return"


@dataclass(frozen=True)
class Setting:
    """Turns problems into a model's tokens, and its tokens into answers. Saved as `config.pencil_task`.

    Attributes:
        task: `"sat"`, `"qbf"` or `"puzzle"`.
        style: `"stepwise"` or `"paper"`.
        mode: `"pencil"`; `"cot"`, the same trace with nothing erased; or `"answer"`, only what survives.
        max_size: The largest problems that the model is trained on.
        edition: Fixes the words, traces, limits and test problems; see `editions.py`.
    """

    task: str
    style: str = "stepwise"
    mode: str = "pencil"
    max_size: int = 10
    edition: int = EDITION

    def __post_init__(self) -> None:
        if self.edition not in EDITIONS:
            raise ValueError(f"this version of pencil-hf knows editions 1 to {EDITION}, not {self.edition!r}")
        choose("task", self.task, list(EDITIONS[self.edition]))
        choose("style", self.style, list(self.problems.styles))
        choose("mode", self.mode, MODES)

    @classmethod
    def from_config(cls, config: Any) -> Setting:
        if not getattr(config, "pencil_task", None):
            raise ValueError("this model's config names no built-in task. To evaluate it on your own, give --task")
        return cls(**{"edition": 1, **config.pencil_task})

    def to_config(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def problems(self) -> Task:
        return EDITIONS[self.edition][self.task]

    @property
    def wording(self) -> Style:
        return self.problems.styles[self.style]

    def new_tokenizer(self) -> PreTrainedTokenizerBase:
        return word_tokenizer([PLAIN_RETURN, *self.wording.words])

    def check(self, problem: Any) -> None:
        """Raises `ValueError`, giving the range, for a problem beyond it."""
        self.wording.check(problem)
        self.check_size(problem.size)

    def check_size(self, size: int) -> None:
        if size > self.max_size:
            unit = self.problems.unit
            raise ValueError(f"too large: {size} {unit}; the model takes up to {self.max_size} {unit}")

    def prompt(self, problem: Any, *, past_limits: bool = False) -> list[str]:
        """The words of the prompt, from the start token to the end of the prompt. Only training goes `past_limits`."""
        if not past_limits:
            self.check(problem)
        return [START, *self.wording.prompt(problem), END_OF_PROMPT]

    def completion(self, problem: Any, limit: float = inf) -> list[str]:
        """The words that the solver writes after the prompt, the end token included."""
        words = self.wording.trace(problem, limit)
        if self.mode == "cot":
            words = [PLAIN_RETURN if word == RETURN else word for word in words]
        if self.mode == "answer":
            words = surviving(words)
        return [*words, END]

    def assignment(self, problem: Any, words: Sequence[str]) -> list[int] | None:
        """The literals that come with the answer "satisfiable"; `None` for other answers, or if the style has none."""
        if self.wording.assignment is None or self.answer(problem, words) is not True:
            return None
        return self.wording.assignment(problem, _bare(words))

    def reference(self, problem: Any, generated: int) -> list[str] | None:
        """The completion to compare a run of `generated` tokens with; `None` if it is too long to write out."""
        try:
            return self.completion(problem, max(MAX_REFERENCE_TOKENS, generated))
        except TraceTooLongError:
            return None

    def answer(self, problem: Any, words: Sequence[str]) -> Any:
        """The answer in the words that survive a finished run; `None` if it ended inside a call."""
        if words.count(CALL) > words.count(PLAIN_RETURN):
            return None
        return self.wording.answer(problem, _bare(words))


def _bare(words: Sequence[str]) -> list[str]:
    return [word for word in words if word not in (END, PLAIN_RETURN)]


def choose(what: str, given: str, known: Sequence[str]) -> None:
    if given not in known:
        raise ValueError(f"unknown {what} {given!r}; choose from {', '.join(known)}")
