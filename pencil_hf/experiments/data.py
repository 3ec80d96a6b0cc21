"""Data sets of problems and traces, written as they are made."""

import glob
import json
import os
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from multiprocessing import parent_process
from pathlib import Path
from random import Random
from signal import SIG_IGN, SIGINT, signal
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any

lazy from datasets import Dataset

from ..core.rule import DEFAULT_BUDGET
from ..tasks.own import OwnTask, in_mode
from ..tasks.setting import Setting
from ..tasks.task import TraceTooLongError
from .problems import draw

# Other settings can give some of the same lines, so resuming compares more than the last.
LINES_COMPARED = 64
LINES_AT_A_TIME = 16


class DataSet:
    """An endless data set. Line `i` depends only on its fields and `i`, so any number of processes agree."""

    sizes: range
    seed: int

    def record(self, rng: Random, size: int) -> dict[str, Any]:
        raise NotImplementedError

    def line(self, index: int) -> bytes:
        record = self.record(Random(f"data {self.seed} {index}"), self.sizes[index % len(self.sizes)])
        return json.dumps(record, ensure_ascii=False).encode() + b"\n"

    def lines(self, indices: range) -> list[bytes]:
        return list(map(self.line, indices))

    def ready_for(self, lines: Path) -> DataSet:
        """The data set that goes on in this file, if it exists. Refuses a size that the task does not have."""
        raise NotImplementedError


@dataclass(frozen=True)
class OwnExamples(DataSet):
    """The rows of a user's task."""

    task: OwnTask
    sizes: range
    mode: str = "pencil"
    test: bool = False
    seed: int = 0

    def record(self, rng: Random, size: int) -> dict[str, Any]:
        if (row := next(self.task.rows(rng, size, "test" if self.test else "train"), None)) is None:
            raise ValueError(f"size {size} has too few distinct problems to split into training and test")
        answer = {} if row.get("answer") is None else {"answer": str(row["answer"])}
        return {"size": size, "prompt": row["prompt"], "completion": in_mode(row, self.mode)["completion"], **answer}

    def ready_for(self, lines: Path) -> DataSet:
        self.task.check_repeatable(self.sizes)
        self.lines(range(len(self.sizes)))
        return self


@dataclass(frozen=True)
class Examples(DataSet):
    """The rows of a built-in task."""

    setting: Setting
    sizes: range
    varied: float = 0.0
    test: bool = False
    seed: int = 0

    def record(self, rng: Random, size: int) -> dict[str, Any]:
        varied, completion = rng.random() < self.varied, None
        while completion is None:
            problem = draw(self.setting.problems, rng, size, varied=varied, test=self.test)
            with suppress(TraceTooLongError):  # which no run could follow to its end
                completion = self.setting.completion(problem, DEFAULT_BUDGET)
        return {
            "size": size,
            # The tokenizer adds the start token, and `tokenize_traces` the end token.
            "prompt": " ".join(self.setting.prompt(problem)[1:]),
            "completion": " ".join(completion[:-1]),
            "problem": json.dumps(problem.to_record()),  # as text, because Arrow's columns cannot mix types
            **({"edition": self.setting.edition} if self.setting.edition > 1 else {}),
        }

    def ready_for(self, lines: Path) -> DataSet:
        setting = replace(self.setting, edition=1) if lines.exists() and _is_first_edition(lines) else self.setting
        for size in self.sizes:
            draw(setting.problems, Random(0), size, varied=self.varied == 1, test=self.test)
        return replace(self, setting=setting)


def write_examples(
    examples: DataSet,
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
    examples = examples.ready_for(lines)

    done, length = _finished_part(examples, lines, count) if lines.exists() else (0, 0)
    lines.parent.mkdir(parents=True, exist_ok=True)
    with closing(_in_parallel(examples, range(done, count), workers)) as made, lines.open("ab") as file:
        file.truncate(length)
        for line in made:
            file.write(line)
            file.flush()
            on_progress(done := done + 1)
    if lines != output:
        # The folder appears whole or not at all, so an interruption here can be resumed too.
        with TemporaryDirectory(dir=lines.parent) as scratch:
            Dataset.from_json(glob.escape(str(lines)), cache_dir=scratch).save_to_disk(f"{scratch}/rows")
            Path(scratch, "rows").replace(output)
        lines.unlink()


def _in_parallel(examples: DataSet, indices: range, workers: int) -> Generator[bytes]:
    """The lines in order. Only a few wait at a time, and a worker's death is an error."""
    pool = ProcessPoolExecutor(workers, initializer=_serve_parent)
    waiting: deque[Future[list[bytes]]] = deque()
    try:
        for start in range(0, len(indices), LINES_AT_A_TIME):
            waiting.append(pool.submit(examples.lines, indices[start : start + LINES_AT_A_TIME]))
            if len(waiting) > 4 * workers:
                yield from waiting.popleft().result()
        for future in waiting:
            yield from future.result()
    except BrokenExecutor:
        raise ChildProcessError("a worker was killed. The rows so far are kept: pass --resume to continue") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _serve_parent() -> None:
    """A worker leaves Ctrl-C to its parent, and does not outlive it."""

    def follow() -> None:
        if parent := parent_process():
            parent.join()
            os._exit(1)

    signal(SIGINT, SIG_IGN)
    Thread(target=follow, daemon=True).start()


def _is_first_edition(lines: Path) -> bool:
    with lines.open("rb") as file:
        return (first := file.readline()).endswith(b"\n") and b'"edition": ' not in first


def _finished_part(examples: DataSet, lines: Path, count: int) -> tuple[int, int]:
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
