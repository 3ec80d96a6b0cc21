"""A machine's run as PENCIL tokens, written by the direct simulator: training data, and the transformer's oracle."""

from collections.abc import Iterator
from itertools import product

from ...core.markers import CALL, RETURN, SEP
from ..fasp import END
from .machine import MOVES, Machine, Step


def step_tokens(machine: Machine) -> dict[str, Step]:
    """Every step that can be spelled with the machine's states and symbols, by its token."""
    steps = map(Step._make, product(machine.states, machine.symbols, MOVES.values()))
    return {str(step): step for step in steps}


def prompt_tokens(machine: Machine, tape: str | None = None) -> list[str]:
    """`[CALL]`, and the steps that write the input and walk back."""
    return [CALL, *map(str, machine.load(tape).summary())]


def trace_tokens(machine: Machine, tape: str | None = None) -> Iterator[str]:
    """What follows the prompt: steps, a summary each time that would halve them, and the end token if it halts."""
    configuration = machine.load(tape)
    live = configuration.summary_length
    for step in machine.simulate(configuration):
        yield str(step)
        live += 1
        if live >= 2 * configuration.summary_length and not machine.halts_in(step.state):
            yield from (SEP, CALL, *map(str, configuration.summary()), RETURN)
            live = configuration.summary_length
    yield END


def training_example(machine: Machine, tape: str | None = None, *, max_tokens: int = 1_000_000) -> dict[str, str]:
    """A `"prompt"` and a `"completion"` for `tokenize_traces`. Raises `ValueError` if the run is not over in time."""
    completion: list[str] = []
    for token in trace_tokens(machine, tape):
        if token == END:  # tokenize_traces adds its tokenizer's own
            break
        if len(completion) >= max_tokens:
            raise ValueError(f"The machine has not halted after {max_tokens:,} tokens.")
        completion.append(f" {token}")
    return {"prompt": " ".join(prompt_tokens(machine, tape)), "completion": "".join(completion)}
