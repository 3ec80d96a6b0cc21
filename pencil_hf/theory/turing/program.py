"""The theorem's construction: one FASP program that simulates a machine, and summarises its own context."""

from ...core.markers import CALL, RETURN, SEP
from ..fasp import (
    END,
    Program,
    concat,
    embed,
    is_token,
    latest,
    length,
    lookup,
    one_hot,
    outer,
    relu,
    rightmost_exact_match,
    seq_max,
    seq_min,
    seq_or,
    seq_sum,
    sign,
    where,
)
from .machine import MOVES, Machine, Step
from .trace import step_tokens


def turing_program(machine: Machine) -> Program:
    """The program that writes `trace_tokens(machine, tape)` after `prompt_tokens(machine, tape)`, for every tape."""
    steps, states, symbols = step_tokens(machine), machine.states, machine.symbols
    labels = [*(f"state {q}" for q in states), *(f"symbol {a}" for a in symbols), *(f"move {m}" for m in MOVES)]

    # What a token says. The opening [CALL] reads as the start state, with a blank in cell 0.
    opening = _code(Step(machine.start, machine.blank, 0), machine)
    said = embed({token: _code(s, machine) for token, s in steps.items()}, default=opening)
    new_state, written = said[: len(states)], said[len(states) : -len(MOVES)]
    move = embed({token: s.move for token, s in steps.items()}).named("move")

    # The configuration. From [SEP] on, it stays as the last step left it. `live` counts the steps in context.
    simulating = (~seq_or(is_token(SEP))).named("simulating")
    state = latest(new_state, when=is_token(*steps)).named("state", states)
    travelled = seq_sum(move).named("travelled")
    cell = ((travelled - move) * simulating).named("cell")
    head = latest(travelled, when=simulating).named("head")
    live = latest(length - 1, when=simulating).named("live")
    low, high = seq_min(cell).named("low"), seq_max(cell).named("high")
    summary_length = (high - low + 1 + relu(high - head - 1)).named("summary_length")

    # Read under the head, or where the summary has got to. Its own tokens get keys past the end of the tape.
    target = (travelled + (low - head) * ~simulating).named("target")
    blank = [a == machine.blank for a in symbols]
    symbol = rightmost_exact_match(target, cell + length * ~simulating, written, blank).named("symbol", symbols)

    # The next step follows the machine's table, or copies the tape going right and then walks back to the head.
    table = [_code(machine.rules.get((q, a), Step(q, a, 0)), machine) for q in states for a in symbols]
    computed = lookup(table, outer(state, symbol)).named("computed", labels)
    copied = (length - live - 3).named("copied")
    turn = where(copied == high - low, sign(head - high), sign(high - low - copied)).named("turn")
    step = where(simulating, computed, concat(state, symbol, one_hot(turn, MOVES.values()))).named("next", labels)

    # A step token scores 3 if its state, symbol and move all agree. The other tokens outbid it when they are due.
    return Program(
        {
            CALL: 4 * is_token(SEP),
            SEP: 4 * (simulating & (live >= 2 * summary_length)),
            RETURN: 4 * (copied == summary_length),
            **{token: step @ _code(s, machine) for token, s in steps.items()},
            END: 5 * lookup([machine.halts_in(q) for q in states], state),
        }
    )


def _code(step: Step, machine: Machine) -> list[int]:
    """A step's state, symbol and move, each one-hot."""
    choices = machine.states, machine.symbols, MOVES.values()
    return [int(part == choice) for part, among in zip(step, choices, strict=True) for choice in among]
