"""A user's own task: a function `example(rng, size)`, or the file that defines it."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from hashlib import blake2b
from pathlib import Path
from random import Random
from typing import Any

from ..core.markers import RETURN
from .setting import MODES, choose
from .task_file import blaming, import_file, seeded_random
from .vocabulary import surviving, tokens_in

Row = Mapping[str, Any]
Example = Callable[[Random, int], Row]
Check = Callable[[Row, str], Any]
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
    check: Check | None = None
    sizes: range = DEFAULT_SIZES
    path: Path | None = None

    @classmethod
    def load(cls, source: str | os.PathLike[str] | Example, check: Check | None = None) -> OwnTask:
        """Takes `example` itself, or the file that defines it."""
        if callable(source):
            return cls(getattr(source, "__name__", "task"), source, check)
        module = import_file(path := Path(source).resolve())
        if not callable(example := getattr(module, "example", None)):
            raise ValueError(f"{path.name} must define example(rng, size), which returns a row")
        sizes = size_range(getattr(module, "SIZES", DEFAULT_SIZES), f"SIZES in {path.name}")
        return cls(path.stem, example, check or getattr(module, "check", None), sizes, path)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker process runs the file again, as its functions belong to no module that could be imported."""
        return (_loaded, (self.path,)) if self.path else (OwnTask, (self.name, self.example, self.check, self.sizes))

    def row(self, rng: Random, size: int) -> Row:
        with blaming(self.path, f"example(rng, {size})"), seeded_random(rng.getrandbits(64)):
            row = self.example(rng, size)
        if not isinstance(row, Mapping) or not all(isinstance(row.get(key), str) for key in ("prompt", "completion")):
            raise ValueError(
                f"example(rng, {size}) must return a dict with the texts 'prompt' and 'completion', such as "
                f"str(trace), not {row!r:.200}"
            )
        return {**row, "size": size}

    def digest(self, sizes: range) -> str:
        rows = (self.row(Random(f"{seed} {size}"), size) for size in sizes for seed in range(3))
        return blake2b(ascii([(row["prompt"], row["completion"]) for row in rows]).encode()).hexdigest()

    def check_repeatable(self, sizes: range) -> None:
        """Resuming, workers and evaluation need one task in all processes, each of which orders sets its own way."""
        if self.digest(sizes) != (_digest_in_another_process(self.path, sizes) if self.path else self.digest(sizes)):
            raise ValueError(
                f"{self.name} gave two rows for one seed: take all that is random from rng, and loop over sorted sets"
            )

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
    if mode == "answer":
        if RETURN in (answer := surviving(tokens_in(row["completion"]))):
            raise ValueError("the mode 'answer' needs traces that close only their own calls")
        return {**row, "completion": " ".join(answer)}
    return row


def trained_for(config: Any) -> tuple[str, range | None]:
    """A model's mode, and its sizes if `pencil train` made it."""
    saved = getattr(config, CONFIG_KEY, None)
    return (saved["mode"], range(saved["sizes"][0], saved["sizes"][1] + 1)) if saved else ("pencil", None)


def size_range(sizes: Any, name: str = "sizes") -> range:
    sizes = range(sizes, sizes + 1) if isinstance(sizes, int) else sizes
    if not isinstance(sizes, range) or not sizes or sizes.step != 1:
        raise ValueError(f"{name} must be a size or a range of them, such as range(1, 9), not {sizes!r:.80}")
    return sizes


@cache
def _loaded(path: Path) -> OwnTask:
    return OwnTask.load(path)


def _digest_in_another_process(path: Path, sizes: range) -> str:
    script = f"import sys, {__name__} as own; print('', own.OwnTask.load(sys.argv[1]).digest({sizes}))"
    settings = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "random"}
    other = subprocess.run([sys.executable, "-c", script, path], env=settings, capture_output=True, text=True)
    if other.returncode:
        raise ValueError(f"{path.name} fails in a second process: {other.stderr.strip()[-500:]}")
    return other.stdout.split()[-1]
