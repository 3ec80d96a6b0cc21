"""Training cells: packed rows against one padded row for each reduced sequence, and the cost of longer traces."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from statistics import median
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DataCollatorForSeq2Seq

from pencil_hf import PencilCollator, disable_pencil
from pencil_hf.tasks.setting import Setting
from pencil_hf.training.packing import UNSUPERVISED, cut_into_windows, default_window

from .report import Result
from .timing import Timing, dtype_name, now, quickest_dtype
from .workloads import Bench, Job, describe, evenly, solved_problems

Example = dict[str, list[int]]
Collator = Callable[[list[Example]], dict[str, torch.Tensor]]
ROWS_PER_STEP = {"cpu": 4, "cuda": 32}
SHORT_WINDOW = 2048  # Longer windows come fewer to a step, so that it holds as many tokens.


def _example(context: list[int], written: list[int]) -> Example:
    return {"input_ids": context + written, "labels": [UNSUPERVISED] * len(context) + written}


def windows(job: Job, window: int | None = None) -> list[Example]:
    """The rows that `tokenize_traces` makes."""
    window = window or default_window(job.config.vocab_size)
    examples = map(_example, job.prompts, job.traces, strict=True)
    cuts = (cut_into_windows(**each, markers=job.markers, window=window, max_context=None) for each in examples)
    return [row for cut in cuts for row in cut]


def reduced_sequences(job: Job) -> list[Example]:
    """The paper's rows."""
    return [_example(*span) for span in job.spans()]


def pad_rows(examples: list[Example]) -> dict[str, torch.Tensor]:
    """Pads on the right, where no real token looks. With no mask the stock model takes its quickest attention."""
    return {
        name: pad_sequence([torch.tensor(each[name]) for each in examples], batch_first=True, padding_value=filler)
        for name, filler in (("input_ids", 0), ("labels", UNSUPERVISED))
    }


def supervised(examples: list[Example]) -> int:
    return sum(len(each["labels"]) - each["labels"].count(UNSUPERVISED) for each in examples)


def on_device(batch: dict[str, torch.Tensor], model: Any) -> dict[str, torch.Tensor]:
    return {name: tensor.to(model.device) for name, tensor in batch.items()}


def _step(model: Any, collate: Collator, examples: list[Example]) -> None:
    """Collation, forward and backward, on float32 weights and under autocast where that is quicker."""
    device = model.device.type
    with torch.autocast(device, torch.bfloat16, enabled=quickest_dtype(device) == torch.bfloat16):
        loss = model(**on_device(collate(examples), model), use_cache=False).loss
    loss.backward()
    model.zero_grad()


def _seconds(model: Any, collate: Collator, steps: list[list[Example]]) -> float:
    # A first step sets up kernels and claims memory. On a GPU that may happen again for each shape.
    for examples in steps[-1:] if model.device.type == "cpu" else steps:
        _step(model, collate, examples)
    start = now()
    for examples in steps:
        _step(model, collate, examples)
    return now() - start


def _in_steps(examples: list[Example], size: int) -> list[list[Example]]:
    return [examples[first : first + size] for first in range(0, len(examples), size)]


def _inputs(collate: Collator, steps: list[list[Example]]) -> int:
    return sum(collate(examples)["input_ids"].numel() for examples in steps)


def _time_epoch(model: Any, collate: Collator, examples: list[Example], rows: int, sampled_steps: int) -> Timing:
    """One shuffled epoch, estimated from steps that are evenly spread from the smallest to the largest."""
    shuffled = Random(0).sample(examples, len(examples))
    steps = _in_steps(shuffled, rows)
    steps.sort(key=lambda step: _inputs(collate, [step]))
    sample = evenly(steps, sampled_steps)
    inputs, tokens = _inputs(collate, steps), supervised(examples)
    seconds = _seconds(model, collate, sample) * inputs / _inputs(collate, sample)
    settings = {"dtype": dtype_name(quickest_dtype(model.device.type)), "steps": len(steps), "timed_steps": len(sample)}
    unpadded = sum(len(each["input_ids"]) for each in examples)
    return Timing(tokens / seconds, {**settings, "inputs": inputs, "unpadded_row_tokens": unpadded})


@dataclass(frozen=True)
class TrainingCell:
    """Supervised tokens a second on the paper's traces of `problems` problems."""

    name: str
    shape: str
    task: str
    size: int
    steps: int
    problems: int = 16

    def run(self, bench: Bench) -> Result:
        setting = Setting(self.task, "paper")
        model = bench.random_model(self.shape, setting, torch.float32).train()
        problems, steps = (self.problems, self.steps) if bench.device == "cpu" else (4 * self.problems, 8 * self.steps)
        job = Job(model.config, *solved_problems(setting, self.size, problems))
        rows, tokenizer = ROWS_PER_STEP[bench.device], setting.new_tokenizer()
        # The peer's rows hold nothing to reduce, so they take the stock way, and get the same fused GELU.
        stock = _time_epoch(model, pad_rows, reduced_sequences(job), rows, 2 * steps)
        collate, long_rows = PencilCollator(tokenizer, model), rows * SHORT_WINDOW // default_window(len(tokenizer))
        ours = _time_epoch(model, collate, windows(job), long_rows, steps)
        inputs = " against ".join(f"{each.settings['inputs'] / job.tokens:.1f}" for each in (ours, stock))
        return Result(
            self.name,
            f"{describe(setting, self.size)}, {problems} traces",
            job.tokens,
            timings={"ours": ours, "stock": stock},
            notes=[f"{inputs} inputs a supervised token"],
        )


@dataclass(frozen=True)
class RouteCell:
    """What the rule in `forward` costs. The contenders take turns, so that a change in the machine's load touches both.

    With `reductions`, a stock collator's padded batch against `PencilCollator`'s, on traces of like length. Without,
    the same batch on an enabled model and on the stock one.
    """

    name: str
    reductions: bool
    rows: int = 4
    length: int = 1024
    rounds: int = 15

    def run(self, bench: Bench) -> Result:
        model, setting = bench.trained_model()
        tokenizer = bench.trained_tokenizer()
        job = Job(model.config, *solved_problems(setting, 10, 4 * self.rows))
        traces = [
            (prompt, trace) for prompt, trace in zip(job.prompts, job.traces, strict=True) if len(trace) >= self.length
        ]
        # Each is a little shorter than the one before, so that there is padding.
        rows = [
            _example(prompt, trace[: self.length - 20 * n]) for n, (prompt, trace) in enumerate(traces[: self.rows])
        ]
        padded, other = DataCollatorForSeq2Seq(tokenizer), copy.deepcopy(model.train())
        if self.reductions:
            contenders = {"ours": (model, padded), "collator": (other, PencilCollator(tokenizer, other))}
        else:
            rows = [
                {name: [job.markers.sep if x == job.markers.ret else x for x in ids] for name, ids in row.items()}
                for row in rows
            ]
            disable_pencil(other)
            contenders = {"ours": (model, padded), "stock": (other, padded)}
        rounds = [[_seconds(*each, [rows]) for each in contenders.values()] for _ in range(self.rounds)]
        rates = (Timing(supervised(rows) / median(column), {}) for column in zip(*rounds, strict=True))
        workload = f"{describe(setting, 10)}, {len(rows)} padded rows{'' if self.reductions else ' without [RETURN]'}"
        return Result(self.name, workload, supervised(rows), dict(zip(contenders, rates, strict=True)))


@dataclass(frozen=True)
class ScalingCell:
    """Time and memory for `tokens` tokens from the middle of a long trace, and for ten times as many."""

    name: str
    shape: str
    tokens: int
    size: int = 10

    def run(self, bench: Bench) -> Result:
        setting = Setting("qbf", "paper")
        model = bench.random_model(self.shape, setting, torch.float32).train()
        collate = PencilCollator(setting.new_tokenizer(), model)
        prompt, trace = max(zip(*solved_problems(setting, self.size, 64), strict=True), key=lambda each: len(each[1]))
        if len(trace) < 10 * self.tokens:
            raise ValueError(f"the longest trace has {len(trace):,} tokens, not {10 * self.tokens:,}")
        whole = Job(model.config, [prompt], [trace])

        costs = []
        for length in (10 * self.tokens, self.tokens):
            steps = _in_steps(windows(whole.one_stretch_each(length)), 1)
            seconds = _seconds(model, collate, steps)
            costs.append((seconds, max(_activation_bytes(model, collate, step) for step in steps)))
        (long_seconds, long_bytes), (short_seconds, short_bytes) = costs
        figures = {"time_ratio": long_seconds / short_seconds, "memory_ratio": long_bytes / short_bytes}
        return Result(
            self.name,
            f"{describe(setting, self.size)}, against {self.tokens:,} tokens",
            10 * self.tokens,
            timings={"ours": Timing(10 * self.tokens / long_seconds, {"rows_per_step": 1})},
            figures={**figures, "activation_bytes": long_bytes},
        )


def _activation_bytes(model: Any, collate: Collator, examples: list[Example]) -> int:
    """All that a step keeps for its backward pass, apart from the weights."""
    kept = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        _step(model, collate, examples)
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    return sum(size for address, size in kept.items() if address not in weights)
