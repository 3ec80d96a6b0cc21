"""Reads problems and traces from JSON Lines files and `datasets` folders."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from ..tasks.task import Task
from ..tasks.vocabulary import END, END_OF_PROMPT, START

Item = TypeVar("Item")
MAX_LINE_BYTES = 1 << 26


def read_problems(path: Path, task: Task) -> list[Any]:
    """The problems in a file that `pencil data` wrote, or in one of the paper's test sets."""
    return list(_read(path, lambda record: task.from_record(_problem_of(record))))


def read_traces(path: str | Path) -> Iterator[dict[str, str]]:
    """Yields a `"prompt"` and a `"completion"` for each line, as `tokenize_traces` takes them.

    A line has those two fields, or a `"text"` that holds both, as in the data.jsonl files of the paper's authors.
    """
    return _read(Path(path), _trace_of)


def _problem_of(record: dict[str, Any]) -> Any:
    return json.loads(record["problem"]) if "problem" in record else record


def _trace_of(record: dict[str, Any]) -> dict[str, str]:
    if "text" in record and "completion" not in record:
        prompt, found, completion = record["text"].removeprefix(START).removesuffix(END).partition(END_OF_PROMPT)
        if not found:
            raise ValueError(f"its text has no {END_OF_PROMPT}")
        return {"prompt": (prompt + found).strip(" "), "completion": completion.strip(" ")}
    if not isinstance(record["prompt"], str) or not isinstance(record["completion"], str):
        raise ValueError("its prompt and completion must be text")
    return {"prompt": record["prompt"], "completion": record["completion"]}


def _read(path: Path, convert: Callable[[dict[str, Any]], Item]) -> Iterator[Item]:
    if path.is_dir():
        from datasets import load_from_disk

        yield from map(convert, load_from_disk(str(path)))
        return
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
            try:
                if len(line) > MAX_LINE_BYTES:
                    raise ValueError(f"longer than the limit of {MAX_LINE_BYTES:,} bytes")
                if text := line.decode("utf-8-sig").strip():
                    if not isinstance(record := json.loads(text), dict):
                        raise ValueError("expected a JSON object")
                    yield convert(record)
            except json.JSONDecodeError as error:
                raise ValueError(f"{path}, line {number}: not one whole JSON object: {error.msg}") from None
            except KeyError as error:
                raise ValueError(f"{path}, line {number}: no field {error}") from None
            except (ValueError, TypeError, AttributeError, RecursionError) as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
