"""Reads a puzzle from JSON: `{"categories": {name: [values]}, "clues": [[kind, value, value or house]]}`."""

import json
import unicodedata
from collections.abc import Iterable
from typing import Any

from .puzzle import ABOUT_A_HOUSE, FIRST_HOUSE, RELATIONS, Clue, Puzzle, check_range


def parse_puzzle(text: str) -> Puzzle:
    try:
        record = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}: not valid JSON, or cut short: {error.msg}") from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply to be a puzzle") from None
    return puzzle_from_record(record)


def puzzle_from_record(record: Any) -> Puzzle:
    pairs = record.items() if isinstance(record, dict) else ()
    fields = _without_repeats((_plain(key), value) for key, value in pairs if _plain(key) in ("categories", "clues"))
    categories, clues = fields.get("categories"), fields.get("clues")
    if not isinstance(categories, dict) or not categories or not isinstance(clues, list):
        raise ValueError('a puzzle is a JSON object with "categories" (names and their values) and a list of "clues"')
    for name, values in categories.items():
        if not isinstance(values, list) or not values or any(type(value) not in (str, int) for value in values):
            raise ValueError(f"category {name!r} must be a list of names or whole numbers")
        if len({_plain(value) for value in values}) < len(values):
            raise ValueError(f"category {name!r} has a value twice")
    blank = Puzzle(categories, ())
    check_range(blank, len(clues))
    if any(len(values) != blank.houses for values in categories.values()):
        counts = ", ".join(f"{name!r} has {len(values)}" for name, values in categories.items())
        raise ValueError(f"every category needs one value for each house, but {counts}")
    return Puzzle(categories, tuple(_clue(blank, clue, number) for number, clue in enumerate(clues, 1)))


def _clue(puzzle: Puzzle, clue: Any, number: int) -> Clue:
    try:
        if not isinstance(clue, list) or len(clue) != 3 or any(type(part) not in (str, int) for part in clue):
            raise ValueError("expected [kind, value, value or house]")
        kind = _plain(clue[0])
        if kind not in RELATIONS:
            raise ValueError(f"unknown kind {clue[0]!r}; the kinds are {', '.join(RELATIONS)}")
        return Clue(kind, _item(puzzle, clue[1]), (_house if kind in ABOUT_A_HOUSE else _item)(puzzle, clue[2]))
    except ValueError as error:
        raise ValueError(f"clue {number}: {error}") from None


def _item(puzzle: Puzzle, name: Any) -> int:
    values = dict(zip(puzzle.items, (value for row in puzzle.categories.values() for value in row), strict=True))
    matches = [item for item, value in values.items() if value == name]
    matches = matches or [item for item, value in values.items() if _plain(value) == _plain(name)]
    if len(matches) != 1:
        raise ValueError(f"{name!r} is in {'several categories; rename one' if matches else 'no category'}")
    return matches[0]


def _house(puzzle: Puzzle, number: Any) -> int:
    houses = [str(house + 1) for house in range(puzzle.houses)]
    if _plain(number) not in houses:
        raise ValueError(f"there is no house {number!r}; houses count from 1 to {puzzle.houses}")
    return FIRST_HOUSE + houses.index(_plain(number))


def _plain(name: Any) -> str:
    """A name without the differences that people do not see or do not mean."""
    return " ".join(unicodedata.normalize("NFKC", str(name)).casefold().split())


def _without_repeats(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"the key {key!r} stands twice in one object")
        record[key] = value
    return record
