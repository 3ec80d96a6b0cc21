"""What a task is: problems, ways to write out their solutions, and an exact check."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any, Generic, TypeVar

Problem = TypeVar("Problem")
MAX_FILE_BYTES = 1 << 20
DEFAULT_BUDGET = 2_000_000  # tokens of thought for one problem


class TraceTooLongError(ValueError):
    """A small problem can take a search of billions of tokens."""


def check_length(words: Sequence[str], limit: float) -> None:
    if len(words) > limit:
        raise TraceTooLongError(f"the solver's trace is longer than {limit:,} tokens")


@dataclass(frozen=True)
class Style(Generic[Problem]):
    """One way to put a task into words.

    Attributes:
        words: Every word that a prompt or a trace may hold, apart from the markers.
        limits: What the words can state, beyond the size.
        prompt: States a problem. Raises `ValueError`, giving the range, if the words cannot.
        trace: Solves a problem in writing, markers included. Gives up with `TraceTooLongError` soon after a limit.
        answer: Reads the answer off the end of a finished run; `None` if there is none.
    """

    words: Sequence[str]
    limits: str
    prompt: Callable[[Problem], list[str]]
    trace: Callable[[Problem, float], list[str]]
    answer: Callable[[Problem, Sequence[str]], Any]


@dataclass(frozen=True)
class Task(Generic[Problem]):
    """A family of problems. Each problem has a `size`, and a `to_record()` that `from_record` reads back.

    Attributes:
        suffixes: The endings of the files that `parse` reads.
        unit: What a problem's size counts.
        paper_sizes: The sizes in the paper's tables.
        paper_problem: Draws from the paper's distribution.
        varied_problem: Draws from a wider one, which covers what users bring.
        is_right: Checks an answer exactly.
        describe: An answer as people read it.
    """

    name: str
    suffixes: tuple[str, ...]
    unit: str
    paper_sizes: range
    styles: Mapping[str, Style[Problem]]
    parse: Callable[[str], Problem]
    from_record: Callable[[Any], Problem]
    paper_problem: Callable[[Random, int], Problem]
    varied_problem: Callable[[Random, int], Problem]
    is_right: Callable[[Problem, Any], bool]
    describe: Callable[[Any], str]

    def read(self, path: Path) -> Problem:
        """The problem in a file. Raises `ValueError` with the line and the cause."""
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ValueError(f"too large: the limit on a problem file is {MAX_FILE_BYTES:,} bytes")
        try:
            return self.parse(content.decode("utf-8-sig"))
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise ValueError(f"line {line}: not UTF-8 text; save the file as UTF-8") from None
