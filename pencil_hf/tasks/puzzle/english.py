"""The words in which a model reads any puzzle. A puzzle's own names are mapped to these by position."""

from .puzzle import MAX_CLUES, MAX_SIZE, Puzzle

CATEGORIES = {
    "colour": ["red", "green", "blue", "white", "yellow"],
    "nationality": ["Brit", "Dane", "German", "Norwegian", "Swede"],
    "pet": ["fish", "bird", "cat", "dog", "horse"],
    "drink": ["tea", "coffee", "milk", "beer", "water"],
    "sport": ["chess", "golf", "polo", "rugby", "tennis"],
}
DIGITS = [str(number) for number in range(1, MAX_SIZE + 1)]
ITEMS = [*(value for values in CATEGORIES.values() for value in values), *DIGITS]
COUNTS = ["one", "two", "three", "four", "five"]
NUMBERS = [f"#{number}" for number in range(1, MAX_CLUES + 2)]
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
}
WORDS = [
    *CATEGORIES,
    *ITEMS,
    *COUNTS,
    *NUMBERS,
    *" ".join(PHRASES.values()).split(),
    *"houses , : is . end".split(),
]


def state(puzzle: Puzzle) -> list[str]:
    """For example `three houses , colour pet : #1 red is next to cat . #2 dog is in house 3 . #3 end`."""
    words = [COUNTS[puzzle.houses - 1], "houses", ",", *list(CATEGORIES)[: len(puzzle.categories)], ":"]
    for number, (kind, first, second) in zip(NUMBERS, puzzle.clues, strict=False):
        words += [number, ITEMS[first], "is", *PHRASES[kind].split(), ITEMS[second], "."]
    return [*words, NUMBERS[len(puzzle.clues)], "end"]
