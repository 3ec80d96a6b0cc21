"""The puzzle task."""

from typing import Any

from ..task import Task
from .generators import paper_puzzle
from .kinds import KINDS, crowded
from .paper import PAPER
from .puzzle import Puzzle
from .reader import parse_puzzle, puzzle_from_record
from .stepwise import STEPWISE


def _describe(grid: Any) -> str:
    if grid is False:
        return "no solution"
    houses = range(1, len(next(iter(grid.values()))) + 1)
    rows = [
        [" ".join(str(cell).split()) for cell in (name, *values)] for name, values in [("house", houses), *grid.items()]
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows)


PUZZLE = Task(
    name="puzzle",
    suffixes=(".json",),
    unit="houses or categories",
    paper_sizes=range(3, 6),
    styles={"stepwise": STEPWISE, "paper": PAPER},
    parse=parse_puzzle,
    from_record=puzzle_from_record,
    paper_problem=paper_puzzle,
    kinds=KINDS,
    drills={"crowded": crowded},
    fingerprint=Puzzle.fingerprint,
    is_right=Puzzle.is_right,
    describe=_describe,
)
