"""Turing machines, and the transformers that run them in bounded context."""

from .formats import parse_machine, read_machine
from .machine import Configuration, Machine, Step
from .program import turing_program
from .runner import Run, TuringTransformer
from .trace import prompt_tokens, step_tokens, trace_tokens, training_example

__all__ = [
    "Configuration",
    "Machine",
    "Run",
    "Step",
    "TuringTransformer",
    "parse_machine",
    "prompt_tokens",
    "read_machine",
    "step_tokens",
    "trace_tokens",
    "training_example",
    "turing_program",
]
