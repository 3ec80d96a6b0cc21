"""Runs a machine on its compiled transformer. All that it reports is read from the tokens that the model writes."""

import time
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ...core.markers import RETURN, SEP
from ...core.rule import Markers, replay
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
        steps = generated = peak = reductions = 0
        summarising, stop_reason, started = False, None, time.perf_counter()
        while stop_reason is None:
            trace, reason = self._generate(context, min(len(context) + 2 * (max_steps - steps), TOKENS_AT_A_TIME))
            stop_reason = {"end": "halt", "budget": None}.get(reason, reason)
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

    @torch.inference_mode()
    def _generate(self, context: list[int], budget: int) -> tuple[list[int], str]:
        input_ids = torch.tensor([context], device=self.model.device)
        output = self.model.generate(
            input_ids, pencil=True, max_new_tokens=budget, return_dict_in_generate=True, output_trace=True
        )
        return output.traces[0], output.stop_reasons[0]

    def _prompt(self, tape: str | None) -> list[int]:
        prompt, limit = prompt_tokens(self.machine, tape), self.model.config.max_position_embeddings
        if len(prompt) > limit:
            raise ValueError(f"The tape takes {len(prompt):,} tokens, and this model is exact on up to {limit:,}.")
        return self.tokenizer.convert_tokens_to_ids(prompt)
