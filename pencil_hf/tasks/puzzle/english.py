"""The words in which a model reads any puzzle. A puzzle's own names are mapped to these by position."""

from collections.abc import Iterable

from .puzzle import MAX_CLUES, MAX_SIZE, SAYABLE_CLUES, Puzzle

CATEGORIES = {
    "colour": ["red", "green", "blue", "white", "yellow", "purple"],
    "nationality": ["Brit", "Dane", "German", "Norwegian", "Swede", "Finn"],
    "pet": ["fish", "bird", "cat", "dog", "horse", "rabbit"],
    "drink": ["tea", "coffee", "milk", "beer", "water", "juice"],
    "sport": ["chess", "golf", "polo", "rugby", "tennis", "hockey"],
    "job": ["baker", "doctor", "farmer", "lawyer", "pilot", "teacher"],
}
DIGITS = [str(number) for number in range(1, MAX_SIZE + 1)]
ITEMS = [*(value for values in CATEGORIES.values() for value in values), *DIGITS]
COUNTS = ["one", "two", "three", "four", "five", "six"]
NUMBERS = [f"#{number}" for number in range(1, SAYABLE_CLUES + 2)]
LIMITS = f"{MAX_CLUES} clues"
PHRASES = {
    "same": "housed with",
    "left": "directly before",
    "right": "directly after",
    "next": "next to",
    "before": "somewhere before",
    "gap1": "next-but-one to",
    "at": "in house",
    "not_at": "outside house",
    "gap2": "next-but-two to",
    "after": "somewhere after",
    "not_same": "apart from",
}


def words(size: int = MAX_SIZE, clues: int = SAYABLE_CLUES, kinds: Iterable[str] = PHRASES) -> list[str]:
    """The words for puzzles of up to this size, with so many clues of these kinds."""
    categories = list(CATEGORIES)[:size]
    return [
        *categories,
        *(value for name in categories for value in CATEGORIES[name][:size]),
        *DIGITS[:size],
        *COUNTS[:size],
        *NUMBERS[: clues + 1],
        *" ".join(PHRASES[kind] for kind in kinds).split(),
        *"houses , : is . end".split(),
    ]


def state(puzzle: Puzzle) -> list[str]:
    """For example `three houses , colour pet : #1 red is next to cat . #2 dog is in house 3 . #3 end`."""
    words = [COUNTS[puzzle.houses - 1], "houses", ",", *list(CATEGORIES)[: len(puzzle.categories)], ":"]
    for number, (kind, first, second) in zip(NUMBERS, puzzle.clues, strict=False):
        words += [number, ITEMS[first], "is", *PHRASES[kind].split(), ITEMS[second], "."]
    return [*words, NUMBERS[len(puzzle.clues)], "end"]
