"""A user's own task: a function `example(rng, size)`, or the file that defines it."""

import random
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from hashlib import blake2b
from os import PathLike
from pathlib import Path
from random import Random
from types import ModuleType
from typing import Any

from ..core.markers import RETURN
from .setting import MODES, choose
from .vocabulary import END, surviving, tokens_in

Row = Mapping[str, Any]
Example = Callable[[Random, int], Row]
CONFIG_KEY = "pencil_own_task"  # holds the mode and the sizes, and never a file to run
DEFAULT_SIZES = range(1, 6)
# Chain of thought writes this in the place of [RETURN], so nothing is erased. A user's own words may include "return".
PLAIN_RETURN = "<|return|>"
# After so many draws in a row with nothing new, a size is taken to have no more problems of a split.
ATTEMPTS = 400


@dataclass(frozen=True)
class OwnTask:
    """Draws a user's problems, each in the split that a hash of its prompt gives it.

    Attributes:
        check: `check(row, answer)` judges the text that survives, where several answers are right.
        sizes: Those to train on, unless others are asked for.
    """

    name: str
    example: Example
    check: Callable[[Row, str], Any] | None = None
    sizes: range = DEFAULT_SIZES
    path: Path | None = None

    @classmethod
    def load(cls, source: "str | PathLike[str] | Example | OwnTask") -> "OwnTask":
        """Takes `example` itself, or runs a file as Python imports one, with its folder on the path."""
        if isinstance(source, OwnTask):
            return source
        if callable(source):
            return cls(getattr(source, "__name__", "task"), source)
        path = Path(source).resolve()
        code = path.read_bytes()
        module = sys.modules["pencil_task"] = ModuleType("pencil_task")
        module.__file__ = str(path)
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        with _blaming(path, "running it"):
            exec(compile(code, path, "exec", dont_inherit=True), vars(module))
        if not callable(example := getattr(module, "example", None)):
            raise ValueError(f"{path.name} must define example(rng, size), which returns a row")
        sizes = size_range(getattr(module, "SIZES", DEFAULT_SIZES), f"SIZES in {path.name}")
        return cls(path.stem, example, getattr(module, "check", None), sizes, path)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker process runs the file again, as its functions belong to no module that could be imported."""
        return (_loaded, (self.path,)) if self.path else (OwnTask, (self.name, self.example, self.check, self.sizes))

    def row(self, rng: Random, size: int) -> Row:
        with _blaming(self.path, f"example(rng, {size})"), _seeded_module(rng):
            row = self.example(rng, size)
        if not isinstance(row, Mapping) or not all(isinstance(row.get(key), str) for key in ("prompt", "completion")):
            raise ValueError(
                f"example(rng, {size}) must return a dict with the texts 'prompt' and 'completion', such as "
                f"str(trace), not {row!r:.200}"
            )
        return {**row, "size": size}

    def check_repeatable(self, sizes: range) -> None:
        """Seeds and exact resuming depend on it."""
        for size in sizes:
            first, second = (self.row(Random(size), size) for _ in range(2))
            if (first["prompt"], first["completion"]) != (second["prompt"], second["completion"]):
                raise ValueError(f"example(rng, {size}) gave two rows for one seed: take all that is random from rng")

    def rows(self, rng: Random, size: int, split: str) -> Iterator[Row]:
        """Different problems of `"train"`, `"validation"` or `"test"`, until the size seems to have no more."""
        seen, misses = set(), 0
        while (misses := misses + 1) <= ATTEMPTS:
            row = self.row(rng, size)
            if split_of(row) == split and (key := fingerprint(row)) not in seen:
                seen.add(key)
                misses = 0
                yield row

    def test_rows(self, size: int, seed: int = 0) -> Iterator[Row]:
        return self.rows(Random(f"test {seed} {size}"), size, "test")

    def is_right(self, row: Row, answer: str) -> bool:
        """Judges the text that survives a run in any mode. `row` is as `example` gave it."""
        words = _answer(answer.replace(PLAIN_RETURN, RETURN))
        if self.check:
            with _blaming(self.path, "check(row, answer)"):
                return bool(self.check(row, " ".join(words)))
        return words == _answer(row["completion"] if row.get("answer") is None else str(row["answer"]))


def _answer(trace: str) -> list[str]:
    return tokens_in(" ".join(surviving(tokens_in(trace))).removesuffix(END).strip())


def fingerprint(row: Row) -> str:
    return " ".join(tokens_in(row["prompt"]))


def split_of(row: Row) -> str:
    """Validation decides when training stops, so its problems are not test problems."""
    # A checksum would not do: it is linear, so all the bit strings in one share would have some parity in common.
    share = blake2b(fingerprint(row).encode()).digest()[0] % 16
    return {0: "test", 1: "validation"}.get(share, "train")


def in_mode(row: Row, mode: str) -> Row:
    """The row as a model of this mode is to write it."""
    choose("mode", mode, MODES)
    if mode == "cot":
        return {**row, "completion": row["completion"].replace(RETURN, f" {PLAIN_RETURN} ")}
    return {**row, "completion": " ".join(surviving(tokens_in(row["completion"])))} if mode == "answer" else row


def trained_for(config: Any) -> tuple[str, range | None]:
    """A model's mode, and its sizes if `pencil train` made it."""
    saved = getattr(config, CONFIG_KEY, None)
    return (saved["mode"], range(saved["sizes"][0], saved["sizes"][1] + 1)) if saved else ("pencil", None)


def size_range(sizes: Any, name: str = "sizes") -> range:
    sizes = range(sizes, sizes + 1) if isinstance(sizes, int) else sizes
    if not isinstance(sizes, range) or not sizes or sizes.step != 1:
        raise ValueError(f"{name} must be a size or a range of them, such as range(1, 9), not {sizes!r:.80}")
    return sizes


def is_task_file(name: str | Path) -> bool:
    return Path(name).suffix.lower() == ".py"


@cache
def _loaded(path: Path) -> OwnTask:
    return OwnTask.load(path)


@contextmanager
def _seeded_module(rng: Random) -> Iterator[None]:
    """Makes a task that draws from the `random` module repeatable too."""
    state = random.getstate()
    random.seed(rng.getrandbits(64))
    try:
        yield
    finally:
        random.setstate(state)


@contextmanager
def _blaming(path: Path | None, action: str) -> Iterator[None]:
    """Gives an error in a task file its line, because the command prints no traceback."""
    try:
        yield
    except Exception as error:
        if path is None:
            raise
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{path.name}, line {lines[-1]}" if lines else path.name
        raise ValueError(f"{place}: {action} raised {type(error).__name__}: {error}") from error
