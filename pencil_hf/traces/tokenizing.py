"""`tokenize_traces`: from a data set of text to rows of `input_ids` and `labels`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any
from uuid import uuid4

from datasets import Dataset, DatasetDict, Features, IterableDataset, IterableDatasetDict, List, Value
from transformers import PreTrainedTokenizerBase

from ..core.rule import Markers, reduce
from ..training.packing import UNSUPERVISED, cut_into_windows, default_window
from .contexts import check_turns
from .encoding import TraceEncoder
from .rows import naming_the_row, without_filler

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
    sampled: bool = False,
) -> Any:
    """Tokenizes prompts and traces into `"input_ids"` and `"labels"`, and ends each trace with the end token.

    A prompt gets the ids that `tokenizer(prompt)` or `chat_prompt_ids` gives it at generation. A trace that is
    malformed, outgrows the model's context or comes to the same live context twice raises `ValueError` with its row
    and the cause.

    Args:
        dataset: A `Dataset`, an `IterableDataset`, a dict of either, or a list of rows. Rows have `"prompt"` and
            `"completion"`, as text or as lists of chat messages, or else `"messages"`. Other columns are dropped.
        tokenizer: Knows the markers, as after `enable_pencil`.
        window: The most supervised tokens in one row. A longer trace becomes several rows with the same total loss.
            By default 8,192, or 2,048 for a vocabulary of over 4,096 tokens.
        max_context: The longest live context allowed. By default `tokenizer.model_max_length`.
        num_proc: Worker processes. A stream is tokenized as it is read, by the data loader's workers.
        sampled: The traces were sampled from a model, so a live context may recur.

    Returns:
        A data set of the kind given; a `Dataset` for a list.
    """
    window = default_window(len(tokenizer)) if window is None else window
    if window < 1:
        raise ValueError(f"window must be at least 1, not {window}.")
    limit = tokenizer.model_max_length if max_context is None else max_context
    tokenize = partial(_tokenize, encode=TraceEncoder(tokenizer), window=window, max_context=limit, sampled=sampled)
    if isinstance(dataset, DatasetDict | IterableDatasetDict):
        splits = {name: _map(split, partial(tokenize, split=name), num_proc) for name, split in dataset.items()}
        return type(dataset)(splits)
    return _map(dataset, tokenize, num_proc)


def _map(dataset: Any, tokenize: Callable[..., Any], num_proc: int | None) -> Dataset | IterableDataset:
    options = {"num_proc": num_proc, "desc": "Tokenizing traces"}
    if isinstance(dataset, list):
        # The rows stay out of Arrow, which would force them all into one shape.
        function = partial(_from_list, rows=dataset, tokenize=tokenize)
        dataset, options = Dataset.from_dict({"row": range(len(dataset))}), {**options, "new_fingerprint": uuid4().hex}
    elif isinstance(dataset, Dataset | IterableDataset):
        features = dataset.features
        if features is None:  # a stream that cannot name its columns, which all have to go
            dataset = dataset.with_format(None).map(_nest).select_columns(["row"])
        function = partial(_from_columns, features=features, tokenize=tokenize)
    else:
        raise TypeError(f"tokenize_traces takes a Dataset, an IterableDataset or a list, not {type(dataset).__name__}.")
    return dataset.with_format(None).map(
        function,
        batched=True,
        batch_size=TRACES_AT_A_TIME,
        with_indices=True,
        remove_columns=dataset.column_names or ["row"],
        features=FEATURES,
        **(options if isinstance(dataset, Dataset) else {}),
    )


def _nest(row: Mapping[str, Any]) -> dict[str, Any]:
    return {"row": dict(row)}


def _from_list(_: Any, indices: list[int], *, rows: list[Any], tokenize: Callable[..., Any]) -> Any:
    return tokenize((index, rows[index]) for index in indices)


def _from_columns(batch: Any, indices: list[int], *, features: Any, tokenize: Callable[..., Any]) -> Any:
    rows = [dict(zip(batch, values, strict=True)) for values in zip(*(batch[name] for name in batch), strict=True)]
    rows = batch["row"] if features is None else rows
    return tokenize(zip(indices, (without_filler(row, features) for row in rows), strict=True))


def _tokenize(
    examples: Iterable[tuple[int, Mapping[str, Any]]],
    *,
    encode: TraceEncoder,
    window: int,
    max_context: int,
    sampled: bool,
    split: str | None = None,
) -> dict[str, list[list[int]]]:
    rows: list[dict[str, list[int]]] = []
    for index, example in examples:
        with naming_the_row(index, split):
            turns = list(encode(example))
            check_turns(turns, encode.text, sampled=sampled)
            for input_ids, labels in _join(turns, encode.markers):
                rows += cut_into_windows(input_ids, labels, encode.markers, window=window, max_context=max_context)
    columns = {name: [row[name] for row in rows] for name in ("input_ids", "labels")}
    return {**columns, "seq_lengths": [[len(row["input_ids"])] for row in rows]}


def _join(turns: list[tuple[list[int], list[int]]], markers: Markers) -> Iterator[tuple[list[int], list[int]]]:
    """A turn whose prompt only adds to the context that the last one left goes on in the same sequence."""
    input_ids: list[int] = []
    labels: list[int] = []
    last: list[int] = []
    for prompt, trace in turns:
        context = reduce(last, markers)
        if prompt[: len(context)] != context:
            yield input_ids, labels
            input_ids, labels, context = [], [], []
        input_ids += prompt[len(context) :] + trace
        labels += [UNSUPERVISED] * (len(prompt) - len(context)) + trace
        last = prompt + trace
    yield input_ids, labels
