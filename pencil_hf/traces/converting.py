"""`convert_cot`: from ordinary chains of thought to traces."""

import copy
import hashlib
import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from statistics import median_low
from threading import Lock
from typing import Any

from datasets import Dataset, DatasetDict, IterableDatasetDict
from datasets.utils import tqdm
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerBase

from ..core.markers import marker_spellings
from .encoding import TraceEncoder
from .folding import Converter, Summarize
from .rows import naming_the_row, rows_of
from .thoughts import Columns


def convert_cot(
    dataset: Any,
    tokenizer: PreTrainedTokenizerBase,
    *,
    max_context: int | None = None,
    summarize: Summarize | None = None,
    summary_tokens: int | None = None,
    prompt_column: str | None = None,
    thought_column: str | None = None,
    answer_column: str | None = None,
    chat: bool = False,
    checkpoint: str | Path | None = None,
    workers: int = 1,
    on_error: Callable[[ValueError], Any] | None = None,
) -> Any:
    """Cuts each thought into blocks, and closes each block with a summary that takes its place.

    Every character of the thought is kept, to be learned. Prints the context saved.

    Args:
        dataset: Rows, a `Dataset`, or a dict of data sets. A row has `"messages"`, or a prompt and a thought.
        tokenizer: That of the model to be trained. It is not changed.
        max_context: The longest live context allowed, with the prompt. By default the prompt and 1,024 tokens.
        summarize: `summarize(problem, work, max_tokens)` gives the summary of `work`, which opens with the last
            summary. By default that is the end of `work` itself. Summaries in the data come before either.
        summary_tokens: The room for a summary. By default a quarter of what the prompt leaves; at most a third.
        prompt_column: By default the first of `prompt`, `problem` and `question`.
        thought_column: By default the first of `completion`, `segments`, `blocks`, `cot`, `reasoning`, `solution`,
            `response` and `answer`.
        answer_column: The answer, if it is not the end of the thought's column.
        chat: Make a prompt that is text into a message of the user.
        checkpoint: A file that keeps each finished row, so that the same call resumes after an interruption.
        workers: How many rows to summarize at once, in threads.
        on_error: Is given the error of a row that cannot be converted, which is then left out. By default it is raised.

    Returns:
        A `Dataset` for `tokenize_traces`, or a dict of them, with the columns `peak_context` and `cot_context`.
    """
    options: dict[str, Any] = {
        "max_context": max_context,
        "summarize": summarize,
        "summary_tokens": summary_tokens,
        "columns": Columns(prompt_column, thought_column, answer_column),
        "chat": chat,
        "checkpoint": checkpoint,
        "workers": workers,
        "on_error": on_error,
    }

    def convert(split: Iterable[Any]) -> Dataset:
        rows = list(converted_rows(split, tokenizer, **options))
        print(Saving(rows))
        names = dict.fromkeys(name for row in rows for name in row)
        return Dataset.from_dict({name: [row.get(name) for row in rows] for name in names}, on_mixed_types="use_json")

    if isinstance(dataset, DatasetDict | IterableDatasetDict):
        return DatasetDict({name: convert(split) for name, split in dataset.items()})
    if isinstance(dataset, Mapping | str):
        raise TypeError(f"convert_cot takes a list of rows or a data set, not {type(dataset).__name__}.")
    return convert(dataset)


def converted_rows(
    dataset: Iterable[Any],
    tokenizer: PreTrainedTokenizerBase,
    *,
    max_context: int | None,
    summarize: Summarize | None,
    summary_tokens: int | None,
    columns: Columns,
    chat: bool,
    checkpoint: str | Path | None,
    workers: int,
    on_error: Callable[[ValueError], Any] | None,
) -> Iterator[dict[str, Any]]:
    """`convert_cot`, one row at a time and in order."""
    for name, value in {"max_context": max_context, "summary_tokens": summary_tokens, "workers": workers}.items():
        if value is not None and value < 1:
            raise ValueError(f"{name} must be at least 1, not {value}.")
    tokenizer = copy.deepcopy(tokenizer)
    markers = [AddedToken(text, special=True, normalized=False) for text in marker_spellings(tokenizer)]
    tokenizer.add_tokens(markers, special_tokens=True)
    converter = Converter(TraceEncoder(tokenizer), summarize, max_context, summary_tokens)
    summarizer = getattr(summarize, "name", None) or getattr(summarize, "__qualname__", type(summarize).__name__)
    vocabulary = sorted(tokenizer.get_vocab().items())
    settings = [vocabulary, tokenizer.chat_template, converter.limit, max_context, summary_tokens, summarizer]
    journal = _Journal(checkpoint, _digest([settings, columns, chat]))

    def convert(row: Any) -> dict[str, Any]:
        if not isinstance(row, Mapping):
            raise ValueError(f"it is a {type(row).__name__}, not a dict")
        if row.get("cot_context") is not None:
            raise ValueError("it has been converted already")
        row = columns.standard(row)
        if chat and isinstance(row.get("prompt"), str):
            row["prompt"] = [{"role": "user", "content": row["prompt"]}]
        return converter(row)

    def task(index: int, row: Any) -> dict[str, Any]:
        with naming_the_row(index):
            return journal.once(row, convert)

    total = len(dataset) if isinstance(dataset, Sized) else None
    for result in tqdm(_in_order(task, rows_of(dataset), workers), total=total, desc="Converting", unit=" rows"):
        try:
            yield result.result()
        except ValueError as error:
            if on_error is None:
                raise
            on_error(error)


class Saving:
    """The contexts that converted rows need, and needed before."""

    def __init__(self, rows: Iterable[Mapping[str, Any]]) -> None:
        lengths = [(row["cot_context"], row["peak_context"]) for row in rows]
        if not lengths:
            raise ValueError("No row was converted.")
        self.before, self.after = zip(*lengths, strict=True)

    def __str__(self) -> str:
        return (
            f"Converted {len(self.after):,} rows. The longest context goes from {max(self.before):,} tokens to "
            f"{max(self.after):,}, and the median from {median_low(self.before):,} to {median_low(self.after):,}."
        )


class _Journal:
    """Finished rows, each under a digest of its source and the settings, so that a stale one is never used."""

    def __init__(self, path: str | Path | None, settings: str) -> None:
        self.path, self.settings, self.lock = Path(path) if path else None, settings, Lock()
        self.offsets: dict[str, int] = {}
        if self.path:
            with self.path.open("a+b") as file:
                file.seek(end := 0)
                for line in file:
                    if not line.startswith(b'["pencil", "'[: len(line)]):
                        raise ValueError(f"{self.path} is not a checkpoint of convert_cot.")
                    if line.endswith(b"\n"):
                        self.offsets[json.loads(line)[1]], end = end, end + len(line)
                file.truncate(end)  # an interruption may have left half a line

    def once(self, row: Any, convert: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        if not self.path:
            return convert(row)
        if (key := _digest([self.settings, row])) in self.offsets:
            with self.path.open("rb") as file:
                file.seek(self.offsets[key])
                return {**(stored := json.loads(file.readline())[2])["new"], **{n: row[n] for n in stored["same"]}}
        result = convert(row)
        # Columns that pass through may hold what JSON cannot.
        same = [name for name in result if name in row and result[name] is row[name]]
        new = {name: None if name in same else value for name, value in result.items()}
        line = json.dumps(["pencil", key, {"new": new, "same": same}])
        with self.lock, self.path.open("a", encoding="utf-8") as file:
            file.write(line + "\n")
        return result


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=repr).encode()).hexdigest()[:32]


def _in_order(task: Callable[[int, Any], Any], rows: Iterable[Any], workers: int) -> Iterator[Future[Any]]:
    """Starts no more rows than there are workers, so that an error or Ctrl-C waits only for those."""
    with ThreadPoolExecutor(workers) as pool:
        running: deque[Future[Any]] = deque()
        for index, row in enumerate(rows):
            running.append(pool.submit(task, index, row))
            if len(running) == workers:
                yield running.popleft()
        yield from running
