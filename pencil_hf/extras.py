"""Names the extra that brings an optional library."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Goes around the imports of an extra's libraries."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"{error}. This needs the {extra} extra: pip install 'pencil-hf[{extra}]'"
        raise ModuleNotFoundError(message, name=error.name) from None
