"""Data sets of problems and traces, written as they are made."""

import glob
import json
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import Pool
from pathlib import Path
from random import Random
from signal import SIG_IGN, SIGINT, signal
from tempfile import TemporaryDirectory

from ..tasks.setting import Setting
from .problems import draw

# Other settings can give some of the same lines, so resuming compares more than the last.
LINES_COMPARED = 64


@dataclass(frozen=True)
class Examples:
    """An endless data set. Line `i` depends only on these fields and `i`, so any number of processes agree."""

    setting: Setting
    sizes: range
    varied: float = 0.0
    test: bool = False
    seed: int = 0

    def line(self, index: int) -> bytes:
        rng, size = Random(f"data {self.seed} {index}"), self.sizes[index % len(self.sizes)]
        problem = draw(self.setting.problems, rng, size, varied=rng.random() < self.varied, test=self.test)
        record = {
            "size": size,
            # The tokenizer adds the start token, and `tokenize_traces` the end token.
            "prompt": " ".join(self.setting.prompt(problem)[1:]),
            "completion": " ".join(self.setting.completion(problem)[:-1]),
            "problem": json.dumps(problem.to_record()),  # as text, because Arrow's columns cannot mix types
        }
        return json.dumps(record, ensure_ascii=False).encode() + b"\n"


def write_examples(
    examples: Examples,
    count: int,
    output: Path,
    *,
    workers: int = 1,
    resume: bool = False,
    on_progress: Callable[[int], None] = lambda done: None,
) -> None:
    """Writes a JSON Lines file or a `datasets` folder. A folder's lines wait in a file beside it until all are made."""
    lines = output if output.suffix.lower() == ".jsonl" else output.with_name(output.name + ".partial.jsonl")
    if lines != output and output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise ValueError(f"{output} already exists; choose another name")
    if lines.exists() and not resume:
        raise ValueError(f"{lines} already exists; pass --resume to continue it, or choose another name")
    for size in examples.sizes:  # one that the task does not have fails here, before any file is made
        draw(examples.setting.problems, Random(0), size, varied=examples.varied == 1, test=examples.test)

    done, length = _finished_part(examples, lines, count) if lines.exists() else (0, 0)
    lines.parent.mkdir(parents=True, exist_ok=True)
    with Pool(workers, signal, (SIGINT, SIG_IGN)) as pool, lines.open("ab") as file:
        file.truncate(length)
        for line in pool.imap(examples.line, range(done, count), chunksize=16):
            file.write(line)
            file.flush()
            on_progress(done := done + 1)
    if lines != output:
        from datasets import Dataset

        # The folder appears whole or not at all, so an interruption here can be resumed too.
        with TemporaryDirectory(dir=lines.parent) as scratch:
            Dataset.from_json(glob.escape(str(lines)), cache_dir=scratch).save_to_disk(f"{scratch}/rows")
            Path(scratch, "rows").replace(output)
        lines.unlink()


def _finished_part(examples: Examples, lines: Path, count: int) -> tuple[int, int]:
    """The number of whole lines in an interrupted file, and their length."""
    done, length, torn = 0, 0, b""
    last: deque[bytes] = deque(maxlen=LINES_COMPARED)
    with lines.open("rb") as file:
        for line in file:
            if line.endswith(b"\n"):
                done, length = done + 1, length + len(line)
                last.append(line)
            else:
                torn = line
    same = all(line == examples.line(index) for index, line in enumerate(last, done - len(last)))
    if done > count or not same or not examples.line(done).startswith(torn):
        raise ValueError(f"{lines} was written with other settings, so it cannot be resumed")
    return done, length
