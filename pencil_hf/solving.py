"""Runs a task's model on problems."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from .bundled import load_model
from .core.generate import generate
from .core.support import context_limit
from .tasks.setting import Setting
from .tasks.task import DEFAULT_BUDGET, Task


@dataclass
class Run:
    """One problem's run. `answer` is the model's own, unchecked, and `None` unless the run came to its end."""

    prompt_ids: list[int]
    trace: list[int] | None
    answer: Any
    stop_reason: str
    generated_tokens: int
    peak_context: int


@dataclass(eq=False)
class Solver:
    """A model made by `pencil train`, with what it needs to read problems and give answers."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    setting: Setting

    @classmethod
    def load(cls, source: str | Path, device: str | torch.device | None = None) -> "Solver":
        """Loads a folder, a model on the Hub, or a bundled model by its task's name; on the GPU if there is one."""
        model = load_model(source).to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        return cls(model, AutoTokenizer.from_pretrained(model.name_or_path), Setting.from_config(model.config))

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
        prompts = [self.tokenizer.convert_tokens_to_ids(self.setting.prompt(problem)) for problem in problems]
        inputs = self.tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt", verbose=False)
        output = generate(
            self.model,
            **inputs.to(self.model.device),
            pencil=True,
            do_sample=False,
            max_new_tokens=budget,
            streamer=streamer,
            output_trace=trace,
            return_dict_in_generate=True,
        )
        survivors = output.sequences[:, inputs["input_ids"].shape[1] :].tolist()
        runs = []
        for row, problem in enumerate(problems):
            words = self.tokenizer.convert_ids_to_tokens(survivors[row])
            stop_reason = output.stop_reasons[row]
            runs.append(
                Run(
                    prompt_ids=prompts[row],
                    trace=output.traces[row] if trace else None,
                    answer=self.setting.answer(problem, words) if stop_reason == "end" else None,
                    stop_reason=stop_reason,
                    generated_tokens=output.generated_tokens[row],
                    peak_context=output.peak_context[row],
                )
            )
        return runs
