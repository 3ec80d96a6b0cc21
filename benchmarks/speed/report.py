"""What a cell measured, and the table of all cells."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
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
        passed: False where an exactness check failed, or a contender wrote other tokens than it should.
    """

    cell: str
    workload: str
    tokens: int
    timings: dict[str, Timing] = field(default_factory=dict)
    targets: dict[str, float] = field(default_factory=dict)
    figures: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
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
    verdicts = [
        f"{least:g}x {peer} {'met' if result.ratio(peer) >= least else 'MISSED'}"
        for peer, least in result.targets.items()
        if peer in result.timings
    ]
    rates = map(rate, ["ours", *PEERS, "one pass"])
    notes = "; ".join([*([] if result.passed else ["FAILED"]), *verdicts, *result.notes])
    return (result.cell, result.workload, f"{result.tokens:,}", *rates, " / ".join(shares), notes)
