"""What a cell measured, and the table of all cells."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from statistics import median
from typing import Any

from .timing import Timing

PEERS = {"uncached": "Uncached", "stock": "Stock", "llama.cpp": "llama.cpp"}
COLUMNS = ("Cell", "Workload", "Tokens", "Ours", *PEERS.values(), "One pass", "Share of peak", "Notes")


@dataclass
class Result:
    """One line of the table.

    Attributes:
        timings: By contender: `"ours"`, a key of `PEERS`, or `"one pass"`.
        targets: By peer, the least ratio of our rate to its rate that the project aims for.
        figures: Whatever else the cell measured.
        ratios_by_run: For each peer in `targets`, the ratio in each run of the cell.
        passed: False where an exactness check failed, or a contender wrote other tokens than it should.
    """

    cell: str
    workload: str
    tokens: int
    timings: dict[str, Timing] = field(default_factory=dict)
    targets: dict[str, float] = field(default_factory=dict)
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
    def from_json(cls, line: str) -> "Result":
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
    ratios = {peer: sorted(run.ratio(peer) for run in runs) for peer in runs[0].targets if peer in timings}
    notes = max((run.notes for run in runs), key=lambda notes: len("".join(notes)))
    return replace(runs[0], timings=timings, figures=figures, notes=notes, ratios_by_run=ratios)


def table(results: Iterable[Result]) -> str:
    """Markdown. Rates are tokens a second, and beside each peer stands our rate over its rate."""
    lines = [COLUMNS, *map(_line, results)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, tuple("-" * width for width in widths))
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _line(result: Result) -> tuple[str, ...]:
    def rate(name: str) -> str:
        if name not in result.timings:
            return ""
        text = f"{result.timings[name].tokens_per_second:,.0f}"
        return f"{text} ({result.ratio(name):.{2 if result.ratio(name) < 10 else 1}f}x)" if name in PEERS else text

    shares = [f"{result.figures[key]:.0%}" for key in ("share_of_peak", "one_pass_share") if key in result.figures]
    verdicts = [_verdict(result, peer) for peer in result.targets if peer in result.timings]
    if short := result.timings.get("short windows"):
        verdicts.append(f"{short.tokens_per_second / result.timings['stock'].tokens_per_second:.1f}x on short windows")
    if "fused stock" in result.timings:
        verdicts.append(f"{result.ratio('fused stock'):.1f}x if stock fuses GELU too")
    if "time_ratio" in result.figures:
        verdicts.append(
            "10x the tokens: {time_ratio:.1f}x the time, {memory_ratio:.2f}x the memory".format(**result.figures)
        )
    rates = map(rate, ["ours", *PEERS, "one pass"])
    notes = "; ".join([*([] if result.passed else ["FAILED"]), *verdicts, *result.notes])
    return (result.cell, result.workload, f"{result.tokens:,}", *rates, " / ".join(shares), notes)


def _verdict(result: Result, peer: str) -> str:
    least, ratios = result.targets[peer], result.ratios_by_run.get(peer, [])
    spread = f" ({ratios[0]:.3g} to {ratios[-1]:.3g})" if len(ratios) > 1 else ""
    return f"{least:g}x {peer} {'met' if result.ratio(peer) >= least else 'MISSED'}{spread}"
