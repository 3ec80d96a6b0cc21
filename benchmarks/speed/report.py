"""What a cell measured, and the table of all cells."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from statistics import median
from typing import Any

from .timing import Timing

PEERS = {"uncached": "Uncached", "stock": "Stock", "llama.cpp": "llama.cpp"}
COLUMNS = ("Cell", "Workload", "Tokens", "Ours", *PEERS.values(), "Notes")


@dataclass
class Result:
    """One line of the table.

    Attributes:
        timings: By contender: `"ours"`, a key of `PEERS`, or another that the notes name.
        figures: Whatever else the cell measured.
        ratios_by_run: For each other contender, our rate over its rate in each run of the cell.
        passed: False where an exactness check failed, or a contender wrote other tokens than it should.
    """

    cell: str
    workload: str
    tokens: int
    timings: dict[str, Timing] = field(default_factory=dict)
    figures: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    ratios_by_run: dict[str, list[float]] = field(default_factory=dict)
    passed: bool = True
    machine: dict[str, Any] = field(default_factory=dict)

    def ratio(self, peer: str) -> float:
        return self.timings["ours"].tokens_per_second / self.timings[peer].tokens_per_second

    def to_json(self) -> str:
        timings = {name: timing._asdict() for name, timing in self.timings.items()}
        ratios = {peer: self.ratio(peer) for peer in PEERS if peer in timings}
        return json.dumps({**asdict(self), "timings": timings, "ratios": ratios})

    @classmethod
    def from_json(cls, line: str) -> Result:
        record = json.loads(line)
        del record["ratios"]
        return cls(**{**record, "timings": {name: Timing(**each) for name, each in record["timings"].items()}})


def summary(runs: list[Result]) -> Result:
    """Each contender's and each figure's median over `runs` of one cell, or the first run that failed."""
    if failed := [run for run in runs if not run.passed]:
        return failed[0]
    middle = len(runs) // 2
    timings = {
        name: sorted((run.timings[name] for run in runs), key=lambda timing: timing.tokens_per_second)[middle]
        for name in runs[0].timings
    }
    figures = {name: median(run.figures[name] for run in runs) for name in runs[0].figures}
    ratios = {peer: sorted(run.ratio(peer) for run in runs) for peer in timings if peer != "ours"}
    notes = max((run.notes for run in runs), key=lambda notes: len("".join(notes)))
    return replace(runs[0], timings=timings, figures=figures, notes=notes, ratios_by_run=ratios)


def table(results: Iterable[Result]) -> str:
    """Markdown. Rates are tokens a second, and beside each peer stands our rate over its rate."""
    lines = [COLUMNS, *map(_line, results)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, tuple("-" * width for width in widths))
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths, strict=True))} |" for line in lines)


def _line(result: Result) -> tuple[str, ...]:
    def rate(name: str) -> str:
        if name not in result.timings:
            return ""
        text, ratio, ratios = (
            f"{result.timings[name].tokens_per_second:,.0f}",
            result.ratio(name),
            result.ratios_by_run.get(name, []),
        )
        spread = f", {ratios[0]:.3g} to {ratios[-1]:.3g}" if len(ratios) > 1 else ""
        return text if name == "ours" else f"{text} ({ratio:.{2 if ratio < 10 else 1}f}x{spread})"

    notes = [f"{name}: {rate(name)}" for name in result.timings if name not in ("ours", *PEERS)]
    if "time_ratio" in result.figures:
        notes.append(
            "10x the tokens: {time_ratio:.1f}x the time, {memory_ratio:.2f}x the memory".format(**result.figures)
        )
    notes = [*([] if result.passed else ["FAILED"]), *notes, *result.notes]
    return (result.cell, result.workload, f"{result.tokens:,}", *map(rate, ["ours", *PEERS]), "; ".join(notes))
