"""Reads rows as they were written, and says which one is at fault."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from datasets import Dataset, IterableDataset, Json


def rows_of(dataset: Iterable[Any]) -> Iterator[Mapping[str, Any]]:
    if isinstance(dataset, Dataset | IterableDataset):
        return (without_filler(row, dataset.features) for row in dataset.with_format(None))
    return iter(dataset)


def without_filler(value: Any, feature: Any) -> Any:
    """Arrow gives each dict in a column the keys of all the others, as nulls, which a chat template would print."""
    if isinstance(feature, Json):
        return value
    if isinstance(value, dict):
        inner = feature if isinstance(feature, dict) else {}
        return {key: without_filler(item, inner.get(key)) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [without_filler(item, getattr(feature, "feature", None)) for item in value]
    return value


@contextmanager
def naming_the_row(index: int, split: str | None = None) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        place = f"Row {index}" if split is None else f"Row {index} of '{split}'"
        raise ValueError(f"{place}: {str(error).removesuffix('.')}.") from None
