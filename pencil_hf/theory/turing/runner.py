"""Runs a machine on its compiled transformer. All that it reports is read from the tokens that the model writes."""

import sys
import time
from collections.abc import Iterator
from typing import NamedTuple

from ...core.markers import RETURN, SEP
from ...core.rule import Markers, replay
from ...core.sequence import SamplingParams, Sequence
from ...engine.engine import Engine
from ...hf.hub import describe_model
from ..fasp import END, compile_program
from .machine import Machine
from .program import turing_program
from .trace import prompt_tokens, step_tokens

DEFAULT_STEPS = 100_000
# Steps are counted from the trace. Taking it in stretches keeps memory flat.
TOKENS_AT_A_TIME = 32_768
CARD_SUMMARY = (
    "A Turing machine, compiled to weights without training. A token is one step: `state,symbol written,move`. "
    "The prompt is `[CALL]` and the steps that write the input. When the machine halts, the context spells its tape."
)


class Run(NamedTuple):
    """Where a run stands. `stop_reason` is `"halt"`, `"budget"` or `"context"`, or `None` while it goes on."""

    stop_reason: str | None
    state: str
    tape: str
    nonblank: int
    steps: int
    generated_tokens: int
    peak_context: int
    reductions: int
    seconds: float

    @property
    def halted(self) -> bool:
        return self.stop_reason == "halt"


class TuringTransformer:
    """A machine compiled to a transformer: one `model` and `tokenizer` for all its inputs."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.model, self.tokenizer = compile_program(turing_program(machine))
        describe_model(self.model, prompt=" ".join(prompt_tokens(machine)), summary=CARD_SUMMARY)

    def run(self, tape: str | None = None, *, max_steps: int = DEFAULT_STEPS) -> Run:
        """Generates until the machine halts, has made `max_steps` steps, or outgrows the model's exact context."""
        return next(run for run in self.progress(tape, max_steps=max_steps) if run.stop_reason)

    def progress(self, tape: str | None = None, *, max_steps: int = DEFAULT_STEPS) -> Iterator[Run]:
        """Like `run`, but also yields the standing after each stretch of tokens."""
        if max_steps < 1:
            raise ValueError(f"The budget must be at least 1 step, not {max_steps}.")
        machine, markers = self.machine, Markers.from_config(self.model.config)
        words = self.tokenizer.convert_ids_to_tokens(list(range(len(self.tokenizer))))
        spelled = step_tokens(machine)
        context = self._prompt(tape)
        # A machine may go round in circles for as long as its budget of steps allows.
        engine, ends = Engine(self.model), frozenset([self.tokenizer.eos_token_id])
        sequence = engine.add_request(context, SamplingParams(sys.maxsize, eos_token_ids=ends, output_trace=True))
        steps = generated = peak = reductions = 0
        summarising, stop_reason, started = False, None, time.perf_counter()
        while stop_reason is None:
            trace = _stretch(engine, sequence, min(max_steps - steps + 1, TOKENS_AT_A_TIME))
            stop_reason = "halt" if sequence.stop_reason == "end" else sequence.stop_reason
            for index, word in enumerate(map(words.__getitem__, trace)):
                if steps == max_steps and word != END:
                    trace, stop_reason = trace[:index], "budget"
                    break
                summarising = word == SEP or (summarising and word != RETURN)
                steps += not summarising and word in spelled

            context, erasures, longest = replay(context, trace, markers)
            generated, reductions, peak = generated + len(trace), reductions + erasures, max(peak, longest)
            simulated = context[: context.index(markers.sep)] if summarising else context
            now = machine.after(spelled[words[token]] for token in simulated if words[token] in spelled)
            seconds = time.perf_counter() - started
            yield Run(stop_reason, now.state, now.tape, now.nonblank, steps, generated, peak, reductions, seconds)

    def _prompt(self, tape: str | None) -> list[int]:
        prompt, limit = prompt_tokens(self.machine, tape), self.model.config.max_position_embeddings
        if len(prompt) > limit:
            raise ValueError(f"The tape takes {len(prompt):,} tokens, and this model is exact on up to {limit:,}.")
        return self.tokenizer.convert_tokens_to_ids(prompt)


def _stretch(engine: Engine, sequence: Sequence, length: int) -> list[int]:
    """The next `length` tokens or a few more, or all that are left."""
    trace: list[int] = []
    sequence.trace = trace
    while len(trace) < length and not sequence.stop_reason:
        engine.step()
    return trace
