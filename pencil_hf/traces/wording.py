"""How `traced` writes Python values and calls: equal ones alike, and the same in every process."""

import re
from annotationlib import Format
from collections.abc import Callable, Mapping, Set
from dataclasses import fields, is_dataclass
from inspect import Parameter, Signature, isroutine, signature
from typing import Any

ADDRESS = re.compile(r"<(?:[^<>]|<\w+>)* at 0x[0-9a-fA-F]+>")


def word(value: Any) -> str:
    """A space, then the value as `print` shows it, with sets in order. Refuses what shows only an address."""
    if isinstance(value, str):
        return f" {value}" if value.strip(" ") else f" {value!r}"
    text = _show(value, format)
    if address := ADDRESS.search(text):
        raise TypeError(
            f"@traced cannot write {address[0]}. Make a list of an iterator, give an object a __repr__, "
            "or say what to write with @traced(call=..., answer=...)."
        )
    return f" {text}"


def call_wording(function: Callable[..., Any], custom: Callable[..., str] | None) -> Callable[..., str]:
    """The function from a call's arguments to its text."""
    parameters, wanted = _signature(function), _signature(custom)
    is_method = parameters is not None and next(iter(parameters.parameters), None) in ("self", "cls")
    # Binding is slow, and changes nothing where every parameter is given by position.
    kinds = [parameter.kind for parameter in parameters.parameters.values()] if parameters else []
    all_given = len(kinds) if all(kind <= Parameter.POSITIONAL_OR_KEYWORD for kind in kinds) else None

    def describe(*args: Any, **kwargs: Any) -> str:
        if parameters is not None and (kwargs or len(args) != all_given):
            bound = parameters.bind(*args, **kwargs)
            bound.apply_defaults()
            # A `custom` that has no place for the defaults gets the arguments as they were given.
            if wanted is None or _takes(wanted, bound.args, bound.kwargs):
                args, kwargs = bound.args, bound.kwargs
        if custom is not None:
            return custom(*args, **kwargs)
        if is_method and (isinstance(args[0], type) or ADDRESS.fullmatch(format(args[0]))):
            args = args[1:]
        named = (f" {name}={word(value)[1:]}" for name, value in kwargs.items())
        return "".join([f" {function.__name__}", *map(word, args), *named])

    return describe


def _signature(function: Any) -> Signature | None:
    try:
        return signature(function, annotation_format=Format.FORWARDREF)  # a method may name its unfinished class
    except TypeError, ValueError:
        return None


def _takes(parameters: Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        parameters.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _show(value: Any, plain: Callable[[Any], str] = repr) -> str:
    """The value's own text, in which each part that varies between processes is replaced."""
    if isinstance(value, str | int | float):
        return plain(value)
    if isinstance(value, Set) and not hasattr(value, "mapping"):  # a dict's keys have their own order
        try:
            ordered = sorted(value, key=lambda item: _show(item) if isinstance(item, Set) else item)
        except TypeError:
            ordered = sorted(value, key=_show)
        return f"{{{', '.join(map(_show, ordered))}}}"
    if isroutine(value):
        return value.__name__
    text = plain(value)
    if "{" in text or "set()" in text or "0x" in text:
        for part in _parts(value):
            if (shown := _show(part)) != (own := repr(part)):
                text = text.replace(own, shown, 1)
    return text


def _parts(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [part for pair in value.items() for part in pair]
    if is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name) for field in fields(value) if field.repr]
    return list(value) if isinstance(value, list | tuple) else []
