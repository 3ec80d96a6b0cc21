"""Turing machines, and the direct simulator that their transformers are checked against."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ...core.markers import DEFAULT_SPELLINGS
from ..fasp import END

SPECIAL_TOKENS = (END, *DEFAULT_SPELLINGS)
# The look-up table, the vocabulary and the width grow with these, and the weights with their products.
MAX_STATES = 500
MAX_RULES = 5000
MOVES = {"L": -1, "S": 0, "R": 1}
HEAD_MARK = "*"


class Step(NamedTuple):
    """One step, and one token: the state after it, the symbol it writes and the head's move (-1, 0 or 1)."""

    state: str
    symbol: str
    move: int

    def __str__(self) -> str:
        return f"{self.state},{self.symbol},{'LSR'[self.move + 1]}"


@dataclass
class Configuration:
    """A state, the cells written so far, which run without a gap from `low` to `high`, and the head's cell."""

    state: str
    blank: str
    cells: dict[int, str] = field(default_factory=dict)
    head: int = 0
    low: int = 0

    def apply(self, step: Step) -> None:
        self.state = step.state
        self.cells[self.head] = step.symbol
        self.low = min(self.low, self.head)
        self.head += step.move

    @property
    def high(self) -> int:
        return self.low + len(self.cells) - 1

    @property
    def tape(self) -> str:
        """The tape from its first non-blank cell to its last."""
        return "".join(self.cells[cell] for cell in sorted(self.cells)).strip(self.blank)

    @property
    def nonblank(self) -> int:
        return sum(symbol != self.blank for symbol in self.cells.values())

    @property
    def summary_length(self) -> int:
        return len(self.cells) + max(0, self.high - self.head - 1)

    def summary(self) -> list[Step]:
        """Steps that rebuild this configuration, up to a shift: write the tape going right, and walk back."""
        if not self.cells:
            return []
        low, high = self.low, self.high
        moves = [(cell, 1) for cell in range(low, high)]
        moves.append((high, (self.head > high) - (self.head < high)))
        moves.extend((cell, -1) for cell in range(high - 1, self.head, -1))
        return [Step(self.state, self.cells[cell], move) for cell, move in moves]


def check_size(states: int, symbols: int) -> None:
    if max(states, symbols) > MAX_STATES or states * symbols > MAX_RULES:
        raise ValueError(
            f"The machine has {states} states and {symbols} symbols. "
            f"The limit is {MAX_STATES} of each, and {MAX_RULES} for their product."
        )


@dataclass(frozen=True)
class Machine:
    """A deterministic machine with one tape, unbounded both ways.

    Args:
        rules: The step for each state and symbol read. A state without rules halts; the others have one a symbol.
        start: The first state.
        blank: The symbol of an unwritten cell. Symbols are single characters.
        tape: The input when none is given. A space is a blank, and the head starts after a `*`, or else at the left.
    """

    rules: Mapping[tuple[str, str], Step]
    start: str
    blank: str
    tape: str = ""

    def __post_init__(self) -> None:
        check_size(len(self.states), len(self.symbols))
        if self.halts_in(self.start):
            raise ValueError(f"There is no rule for the start state {self.start!r}.")
        for symbol in self.symbols:
            if len(symbol) != 1 or symbol.isspace() or symbol == HEAD_MARK:
                raise ValueError(f"{symbol!r} cannot be a symbol: it must be one character, and not a space or '*'.")
        for state in self.states:
            if state.split() != [state] or any(token in state for token in SPECIAL_TOKENS):
                raise ValueError(f"{state!r} cannot be a state: it must be one word, and hold no marker.")
            missing = [symbol for symbol in self.symbols if (state, symbol) not in self.rules]
            if missing and not self.halts_in(state):
                raise ValueError(f"There is no rule for state {state!r} and symbol {missing[0]!r}.")
        for step in self.rules.values():
            if step.move not in MOVES.values():
                raise ValueError(f"A move is -1, 0 or 1, and not {step.move!r}.")

    @cached_property
    def states(self) -> list[str]:
        return sorted(self._running | {step.state for step in self.rules.values()})

    @cached_property
    def symbols(self) -> list[str]:
        return sorted({self.blank, *(read for _, read in self.rules), *(step.symbol for step in self.rules.values())})

    @cached_property
    def _running(self) -> set[str]:
        return {state for state, _ in self.rules}

    def halts_in(self, state: str) -> bool:
        return state not in self._running

    def load(self, tape: str | None = None) -> Configuration:
        """The configuration before the first step."""
        tape = self.tape if tape is None else tape
        if tape.count(HEAD_MARK) > 1:
            raise ValueError(f"The tape has more than one {HEAD_MARK!r}, which marks where the head starts.")
        symbols = tape.replace(HEAD_MARK, "").replace(" ", self.blank)
        if unknown := set(symbols) - set(self.symbols):
            known = " ".join(self.symbols)
            raise ValueError(f"The tape holds {min(unknown)!r}, but the machine's symbols are {known}.")
        return Configuration(self.start, self.blank, dict(enumerate(symbols)), max(tape.find(HEAD_MARK), 0))

    def after(self, steps: Iterable[Step]) -> Configuration:
        """The configuration that `steps` spell on an empty tape."""
        configuration = Configuration(self.start, self.blank)
        for step in steps:
            configuration.apply(step)
        return configuration

    def simulate(self, configuration: Configuration) -> Iterator[Step]:
        """Runs the machine directly, changing `configuration` in place, and yields each step once it is made."""
        while not self.halts_in(configuration.state):
            step = self.rules[configuration.state, configuration.cells.get(configuration.head, self.blank)]
            configuration.apply(step)
            yield step
