"""Notices when traced calls pass news to each other through a shared argument, where the model cannot see it."""

import re
from copy import copy
from typing import Any

# Larger arguments are not watched, because each call copies them.
MOST_ITEMS = 256


class StateWatch:
    """`finding` describes the first call that was given a container with changes that an erased call had made."""

    def __init__(self) -> None:
        self.finding: str | None = None
        self._changed: dict[int, tuple[Any, Any, str]] = {}  # by id: the container, its state before, the call

    def enter(self, call: str, arguments: list[Any]) -> list[tuple[Any, Any]]:
        """Returns the containers among `arguments`, each with a copy, for `leave`."""
        if self.finding:
            return []
        shared = [value for value in arguments if isinstance(value, set | list | dict) and len(value) <= MOST_ITEMS]
        for value in shared:
            _, before, changer = self._changed.get(id(value), (value, value, ""))
            if changer and _untold(before, value, ""):
                self.finding = (
                    f"The call {changer.strip()!r:.60} changes a {type(value).__name__} that {call.strip()!r:.60} is "
                    "given later, and its answer does not say how. Return the change, so that it survives."
                )
        return [(value, copy(value)) for value in shared]

    def leave(self, call: str, entered: list[tuple[Any, Any]], answer: str) -> None:
        for value, before in entered:
            if _untold(before, value, answer):
                self._changed[id(value)] = value, before, call
            else:
                self._changed.pop(id(value), None)


def _untold(before: Any, after: Any, answer: str) -> bool:
    """Whether `after` holds something new of which `answer` lacks a word."""
    if isinstance(after, set):
        new = list(after - before)
    else:
        old, items = (value if isinstance(value, dict) else dict(enumerate(value)) for value in (before, after))
        new = [item for key, item in items.items() if key not in old or old[key] is not item]
    return bool(new) and not set(re.findall(r"\w+", " ".join(map(str, new)))) <= set(re.findall(r"\w+", answer))
