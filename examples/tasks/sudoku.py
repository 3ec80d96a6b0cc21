"""4x4 Sudoku, by backtracking. The size is the number of empty cells."""

import pencil_hf as pencil

SIZES = range(1, 9)
CELLS = [row + column for row in "abcd" for column in "1234"]
UNITS = {cell: {cell[0], cell[1], (cell[0] < "c", cell[1] < "3")} for cell in CELLS}  # its row, column and box


def text(grid):
    return "".join(f" {cell}={grid[cell]}" for cell in CELLS if cell in grid) if grid else " stuck"


@pencil.traced(call=lambda grid, cell: f" options {cell}", answer=lambda digits: f" {' '.join(digits)} ;")
def options(grid, cell):
    peers = {peer: grid.get(peer, "_") for peer in CELLS if peer != cell and UNITS[peer] & UNITS[cell]}
    pencil.think("".join(f" {peer} {digit}" for peer, digit in peers.items()))
    return [digit for digit in "1234" if digit not in peers.values()]


@pencil.traced(call=lambda grid, last: f" {last}={grid[last]}" if last else " solve", answer=text)
def solve(grid, last):
    for cell in CELLS[CELLS.index(last) + 1 if last else 0 :]:
        pencil.think(f" {cell} {grid.get(cell, '_')}")
        if cell not in grid:
            for digit in options(grid, cell):
                pencil.think(f" try {digit}")
                if solved := solve(grid | {cell: digit}, cell):
                    return solved
            return None
    return grid


def example(rng, size):
    while not (full := solve(dict(zip(rng.sample(CELLS, 4), "1234", strict=True)), None)):
        pass
    given = {cell: full[cell] for cell in rng.sample(CELLS, 16 - size)}
    with pencil.Trace() as trace:
        solve(given, None)
    return {"prompt": f"{text(given)} ?", "completion": str(trace)}
