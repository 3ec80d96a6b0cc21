"""Reads problems and traces from JSON Lines files and `datasets` folders."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

lazy from datasets import Dataset, load_from_disk

from ..tasks.files import NOT_TEXT
from ..tasks.task import Task
from ..tasks.vocabulary import END, END_OF_PROMPT, START

MAX_LINE_BYTES = 1 << 26
ONE_A_LINE = "the file must be JSON Lines, with one object on each line"


def read_problems(path: Path, task: Task) -> list[Any]:
    """The problems in a file that `pencil data` wrote, or in one of the paper's test sets."""
    return list(read_records(path, lambda record: problem_of(record, task)))


def problem_of(record: dict[str, Any], task: Task) -> Any:
    problem = record.get("problem", record)
    return task.from_record(_as_object(json.loads(problem) if isinstance(problem, str) else problem))


def trace_of(record: dict[str, Any]) -> dict[str, str]:
    """A row for `tokenize_traces`. The data.jsonl files of the paper's authors hold both its fields in one `"text"`."""
    if isinstance(record.get("text"), str) and "completion" not in record:
        prompt, found, completion = record["text"].removeprefix(START).removesuffix(END).partition(END_OF_PROMPT)
        if not found:
            raise ValueError(f"its text has no {END_OF_PROMPT}")
        record = {"prompt": (prompt + found).strip(" "), "completion": completion.strip(" ")}
    if not isinstance(record["prompt"], str) or not isinstance(record["completion"], str):
        raise ValueError("its prompt and completion must be text")
    (record["prompt"] + record["completion"]).encode()  # JSON can spell half a character, which no tokenizer takes
    return {"prompt": record["prompt"], "completion": record["completion"]}


def read_records[Item](path: Path, convert: Callable[[dict[str, Any]], Item]) -> Iterator[Item]:
    """Yields `convert(record)` for each line or row. Whatever is wrong with one raises `ValueError` with its place."""
    if path.is_dir():
        for number, row in enumerate(load_split(path)):
            with naming(f"{path}, row {number}"):
                yield convert(row)
        return
    with path.open("rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES + 1), b""), 1):
            with naming(f"{path}, line {number}"):
                if len(line) > MAX_LINE_BYTES:
                    raise ValueError(f"longer than the limit of {MAX_LINE_BYTES:,} bytes")
                if text := line.decode("utf-8-sig").strip():
                    yield convert(_as_object(json.loads(text)))


def load_split(folder: Path) -> Any:
    """The one `Dataset` that `save_to_disk` wrote."""
    if not isinstance(rows := load_from_disk(str(folder)), Dataset):
        raise ValueError(f"{folder} holds several splits; give the folder of one: {', '.join(rows)}")
    return rows


def _as_object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"expected a JSON object; {ONE_A_LINE}")
    return value


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Raises what is wrong with the input as a `ValueError` that opens with its place."""
    try:
        yield
    except UnicodeDecodeError:
        raise ValueError(f"{place}: {NOT_TEXT}") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"{place}: not one whole JSON object: {error.msg}; {ONE_A_LINE}") from None
    except KeyError as error:
        raise ValueError(f"{place}: no field {error}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{place}: {error}") from None
