"""What a task is: problems, ways to write out their solutions, and an exact check."""

import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

from .files import read_text

Hints = Callable[[Sequence[str]], Iterable[tuple[int, bool]]]
DEFAULT_COUNT = 100  # test problems of each size
SHARES = 16  # problems fall into so many by a hash, and the first share is kept for testing


class TraceTooLongError(ValueError):
    """A small problem can take a search of billions of tokens."""


def is_test(fingerprint: str) -> bool:
    return zlib.crc32(fingerprint.encode()) % SHARES == 0


def check_length(words: Sequence[str], limit: float) -> None:
    if len(words) > limit:
        raise TraceTooLongError(f"the solver's trace is longer than {limit:,} tokens")


@dataclass(frozen=True)
class Style[Problem]:
    """One way to put a task into words.

    Attributes:
        words: Every word that a prompt or a trace may hold, apart from the markers.
        limits: What the words can state, beyond the size.
        prompt: States a problem.
        trace: Solves a problem in writing, markers included. Gives up with `TraceTooLongError` soon after a limit.
        answer: Reads the answer off the end of a finished run; `None` if there is none.
        check: Raises `ValueError`, giving the range, for a problem past the limits.
        assignment: Reads the literals that come with the answer "satisfiable", in a style that gives them.
        hints: Finds, in stretches of traces, the places of truth values that the solver works out and does not write.
    """

    words: Sequence[str]
    limits: str
    prompt: Callable[[Problem], list[str]]
    trace: Callable[[Problem, float], list[str]]
    answer: Callable[[Problem, Sequence[str]], Any]
    check: Callable[[Problem], Any]
    assignment: Callable[[Problem, Sequence[str]], list[int]] | None = None
    hints: Hints | None = None


@dataclass(frozen=True)
class Task[Problem]:
    """A family of problems. Each problem has a `size`, and a `to_record()` that `from_record` reads back.

    Attributes:
        suffixes: The endings of the files that `parse` reads.
        unit: What a problem's size counts.
        paper_sizes: The sizes in the paper's tables.
        paper_problem: Draws from the paper's distribution.
        kinds: Each draws one kind of problem. Together they cover what users bring, and go a little past the limits.
        fingerprint: The same for problems that must stay on one side of the split into training and test.
        is_right: Checks an answer exactly.
        describe: An answer as people read it.
        drills: Kinds that are dense in one rare step of a trace. They come up only where a recipe names them.
    """

    name: str
    suffixes: tuple[str, ...]
    unit: str
    paper_sizes: range
    styles: Mapping[str, Style[Problem]]
    parse: Callable[[str], Problem]
    from_record: Callable[[Any], Problem]
    paper_problem: Callable[[Random, int], Problem]
    kinds: Mapping[str, Callable[[Random, int], Problem]]
    fingerprint: Callable[[Problem], str]
    is_right: Callable[[Problem, Any], bool]
    describe: Callable[[Any], str]
    drills: Mapping[str, Callable[[Random, int], Problem]] = field(default_factory=dict)

    def varied_problem(self, rng: Random, size: int) -> Problem:
        """Draws a problem of any kind."""
        kinds = list(self.kinds.values())
        return (rng.choice(kinds) if len(kinds) > 1 else kinds[0])(rng, size)

    def read(self, path: Path) -> Problem:
        """The problem in a file. Raises `ValueError` with the line and the cause."""
        with path.open("rb") as file:
            return self.parse(read_text(file, path.suffix))
