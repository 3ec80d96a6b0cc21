"""Runs a task's model on problems."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import parse_flag_from_env
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from .bundled import load_model
from .core.architecture import context_limit
from .core.rule import DEFAULT_BUDGET
from .engine.engine import Engine
from .hf.enable import enable_pencil
from .tasks.setting import Setting
from .tasks.task import Task


def choose_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, once it is known to work. By default this process's CUDA GPU if there is one, else the CPU."""
    has_gpu = torch.cuda.is_available() and not parse_flag_from_env("ACCELERATE_USE_CPU")
    try:
        device = torch.device(name or ("cuda" if has_gpu else "cpu"))
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", max(0, int(os.environ.get("LOCAL_RANK", "0"))))
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"cannot use the device {name or 'cuda'}: {str(error).splitlines()[0][:200]}") from None
    return device


def load_with_tokenizer(
    source: str | Path, device: str | torch.device | None = None
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    model = load_model(source).to(choose_device(device))
    return model, AutoTokenizer.from_pretrained(model.name_or_path)


@dataclass
class Run:
    """One problem's run. `answer` is the model's own, unchecked, and `None` unless the run came to its end.

    `assignment` is its own too: the literals, in the problem's numbers, by which it calls a formula satisfiable.
    """

    prompt_ids: list[int]
    trace: list[int] | None
    answer: Any
    stop_reason: str
    generated_tokens: int
    peak_context: int
    assignment: list[int] | None = None

    def is_right(self, setting: Setting, problem: Any) -> bool:
        """The exact check of the answer, and of the assignment where the model gives one."""
        if self.assignment is not None:
            return problem.is_satisfied_by(self.assignment)
        return self.answer is not None and setting.problems.is_right(problem, self.answer)


@dataclass(eq=False)
class Solver:
    """A model made by `pencil train`, with what it needs to read problems and give answers.

    With an `engine`, such as a `RemoteEngine`, the model runs there.
    """

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    setting: Setting
    engine: Any = None

    @classmethod
    def load(cls, source: str | Path, device: str | torch.device | None = None) -> Solver:
        """Loads a folder, a model on the Hub, or a bundled model by its task's name; on the GPU if there is one."""
        model, tokenizer = load_with_tokenizer(source, device)
        setting = Setting.from_config(model.config)
        enable_pencil(model, tokenizer)
        return cls(model, tokenizer, setting)

    def check(self, task: Task, problem: Any) -> None:
        """Raises `ValueError` with the cause, unless the model can take this problem."""
        if task.name != self.setting.task:
            raise ValueError(f"it is a {task.name} problem, but the model is for {self.setting.task}")
        length, limit = len(self.setting.prompt(problem)), context_limit(self.model.config)
        if limit and length > limit:
            raise ValueError(f"too large: its prompt has {length:,} tokens; the model takes up to {limit:,}")

    def run(
        self, problems: Sequence[Any], *, budget: int = DEFAULT_BUDGET, streamer: Any = None, trace: bool = False
    ) -> list[Run]:
        """Generates greedily for all the problems at once. Raises `ValueError` for one beyond the model's range."""
        if not problems:
            return []
        if self.engine:
            if streamer is not None:
                raise NotImplementedError("a solver with its own engine takes no streamer")
            return list(self.stream(problems, budget=budget, trace=trace))
        prompts = list(map(self._prompt, problems))
        inputs = self.tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt", verbose=False)
        output = self.model.generate(
            **inputs.to(self.model.device),
            pencil=True,
            do_sample=False,
            max_new_tokens=budget,
            streamer=streamer,
            output_trace=trace,
            return_dict_in_generate=True,
        )
        survivors = output.sequences[:, inputs["input_ids"].shape[1] :].tolist()
        traces = output.traces if trace else [None] * len(problems)
        ends = output.stop_reasons, output.generated_tokens, output.peak_context
        return list(map(self._read, problems, prompts, survivors, traces, *ends, strict=True))

    def stream(self, problems: Sequence[Any], *, budget: int = DEFAULT_BUDGET, trace: bool = False) -> Iterator[Run]:
        """Like `run`, but yields each run as soon as it and those before it have finished."""
        engine, prompts = self.engine or Engine(self.model), list(map(self._prompt, problems))
        settings: dict[str, Any] = {"do_sample": False, "max_new_tokens": budget, "output_trace": trace}
        requests = [engine.add_request(prompt, **settings) for prompt in prompts]
        for problem, prompt, request in zip(problems, prompts, requests, strict=True):
            while request.stop_reason is None:
                engine.step()
            if request.error:
                raise request.error
            yield self.read(problem, prompt, request)

    def read(self, problem: Any, prompt: list[int], request: Any) -> Run:
        """The run in an engine's finished request."""
        end = request.stop_reason, request.generated_tokens, request.peak_context
        return self._read(problem, prompt, request.survivors, request.trace, *end)

    def _prompt(self, problem: Any) -> list[int]:
        return self.tokenizer.convert_tokens_to_ids(self.setting.prompt(problem))

    def _read(
        self,
        problem: Any,
        prompt: list[int],
        survivors: list[int],
        trace: list[int] | None,
        stop_reason: str,
        generated_tokens: int,
        peak_context: int,
    ) -> Run:
        words = self.tokenizer.convert_ids_to_tokens(survivors) if stop_reason == "end" else []
        answer, assignment = self.setting.answer(problem, words), self.setting.assignment(problem, words)
        return Run(prompt, trace, answer, stop_reason, generated_tokens, peak_context, assignment)
