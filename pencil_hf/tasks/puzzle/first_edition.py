"""The puzzle task's first edition: up to 5 by 5, eight kinds of clue, and a search in the order of the table."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ...core.markers import CALL, RETURN, SEP
from . import english, paper, stepwise
from .generators import varied_puzzle
from .puzzle import Puzzle, check_range

SIZE, CLUES = 5, 40
KINDS = ("same", "left", "right", "next", "before", "gap1", "at", "not_at")
WORDS, LIMITS = english.words(SIZE, CLUES, KINDS), f"{CLUES} clues"


class _Search(stepwise.Search):
    anywhere = (1 << SIZE) - 1

    def _candidates(self, retry: list[int]) -> list[tuple[list[str], Sequence[int]]]:
        return [([], self.items)]

    def _fill(self, domains: list[int]) -> None:
        """Every item has been picked."""

    def _fail(self, item: int) -> None:
        self.words += [SEP, "fail", RETURN]


class _PaperSearch(paper.Search):
    tail_call = f"{SEP} {CALL}"


def _check(puzzle: Puzzle) -> None:
    check_range(puzzle, size=SIZE, most=CLUES)
    if unknown := sorted({clue.kind for clue in puzzle.clues}.difference(KINDS)):
        raise ValueError(f"this model has no words for clues of the kind {unknown[0]!r}; the bundled one has")


varied = partial(varied_puzzle, relations=KINDS, most=CLUES)
STEPWISE = replace(
    stepwise.STEPWISE,
    words=[*WORDS, *KINDS, *stepwise.SETS[: 1 << SIZE], *stepwise.OWN_WORDS],
    limits=LIMITS,
    check=_check,
    trace=lambda puzzle, limit: _Search(puzzle, limit).trace(),
)
PAPER = replace(
    paper.PAPER,
    words=[*WORDS, *paper.OWN_WORDS],
    limits=LIMITS,
    check=_check,
    trace=lambda puzzle, limit: _PaperSearch(puzzle, limit).trace(),
)
