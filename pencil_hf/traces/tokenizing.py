"""`tokenize_traces`: from a data set of text to rows for `PencilCollator`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from datasets import Dataset, DatasetDict, Features, IterableDataset, IterableDatasetDict, List, Value
from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from ..core.rule import Markers
from ..training.packing import UNSUPERVISED, cut_into_windows, default_window
from .encoding import TraceEncoder

# TRL truncates rows by default. It keeps "seq_lengths", from which the collator can tell.
FEATURES = Features({name: List(Value("int32")) for name in ("input_ids", "labels", "seq_lengths")})
# Few at a time, because one trace may have a million tokens.
TRACES_AT_A_TIME = 16


def tokenize_traces(
    dataset: Any,
    tokenizer: PreTrainedTokenizerBase,
    *,
    window: int | None = None,
    max_context: int | None = None,
    num_proc: int | None = None,
) -> Any:
    """Tokenizes prompts and traces into `"input_ids"` and `"labels"`, and ends each trace with the end token.

    A prompt gets the ids that `tokenizer(prompt)` or the chat template gives it at generation. A malformed trace, or
    one that outgrows the model's context, raises `ValueError` with its row and the cause.

    Args:
        dataset: A `Dataset`, an `IterableDataset`, a dict of either, or a list of rows. Rows have `"prompt"` and
            `"completion"`, as text or as lists of chat messages, or else `"messages"`. Other columns are dropped.
        tokenizer: Knows the markers, as after `enable_pencil`.
        window: The most supervised tokens in one row. A longer trace becomes several rows with the same total loss.
            By default 8,192, or 2,048 for a vocabulary of over 4,096 tokens.
        max_context: The longest live context allowed. By default `tokenizer.model_max_length`.
        num_proc: Worker processes. A stream is tokenized as it is read, by the data loader's workers.

    Returns:
        A data set of the kind given; a `Dataset` for a list.
    """
    window = default_window(len(tokenizer)) if window is None else window
    if window < 1:
        raise ValueError(f"window must be at least 1, not {window}.")
    limit = tokenizer.model_max_length if max_context is None else max_context
    tokenize = partial(_tokenize_batch, encode=TraceEncoder(tokenizer), window=window, max_context=limit)
    if isinstance(dataset, DatasetDict | IterableDatasetDict):
        splits = {name: _map(split, partial(tokenize, split=name), num_proc) for name, split in dataset.items()}
        return type(dataset)(splits)
    return _map(Dataset.from_list(dataset) if isinstance(dataset, list) else dataset, tokenize, num_proc)


def _map(dataset: Dataset | IterableDataset, tokenize: Any, num_proc: int | None) -> Dataset | IterableDataset:
    if not isinstance(dataset, Dataset | IterableDataset):
        raise TypeError(f"tokenize_traces takes a Dataset, an IterableDataset or a list, not {type(dataset).__name__}.")
    dataset = dataset.with_format(None)
    return dataset.map(
        tokenize,
        batched=True,
        batch_size=TRACES_AT_A_TIME,
        with_indices=True,
        remove_columns=dataset.column_names or list(next(iter(dataset), ())),  # a stream may not know its columns
        features=FEATURES,
        **({"num_proc": num_proc, "desc": "Tokenizing traces"} if isinstance(dataset, Dataset) else {}),
    )


def _tokenize_batch(
    batch: Mapping[str, list[Any]],
    indices: list[int],
    *,
    encode: TraceEncoder,
    window: int,
    max_context: int,
    split: str | None = None,
) -> dict[str, list[list[int]]]:
    rows: list[dict[str, list[int]]] = []
    for index, *values in zip(indices, *(batch[name] for name in batch), strict=True):
        with naming_the_row(index, split):
            for prompt, trace in encode(dict(zip(batch, values, strict=True))):
                rows += windows(prompt, trace, encode.markers, window, max_context)
    columns = {name: [row[name] for row in rows] for name in ("input_ids", "labels")}
    return {**columns, "seq_lengths": [[len(row["input_ids"])] for row in rows]}


def windows(
    prompt: list[int], trace: list[int], markers: Markers, window: int, max_context: int | None
) -> list[dict[str, list[int]]]:
    """The training rows of one trace."""
    labels = [UNSUPERVISED] * len(prompt) + trace
    return list(cut_into_windows(prompt + trace, labels, markers, window=window, max_context=max_context))


@contextmanager
def naming_the_row(index: int, split: str | None = None) -> Iterator[None]:
    try:
        yield
    except (ValueError, TemplateError) as error:
        place = f"Row {index}" if split is None else f"Row {index} of '{split}'"
        raise ValueError(f"{place}: {str(error).removesuffix('.')}.") from None
