"""The contenders that run on PyTorch: ours, an uncached loop and a stock loop with a cache."""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from pencil_hf import Engine, disable_pencil
from pencil_hf.core.sequence import Sequence
from pencil_hf.engine.sampler import sample
from pencil_hf.runners.batch import Chunk

from .timing import Timing, dtype_name, now, timed, using_threads
from .workloads import Job

# Runs one row to its stop, and returns the seconds that count.
Loop = Callable[[Any, Job, Sequence], float]


def left_padded(prompts: list[list[int]], device: Any) -> dict[str, torch.Tensor]:
    rows = [torch.tensor(prompt) for prompt in prompts]
    parts = {"input_ids": rows, "attention_mask": [torch.ones_like(row) for row in rows]}
    return {name: pad_sequence(part, batch_first=True, padding_side="left").to(device) for name, part in parts.items()}


def write_with_pencil(model: Any, job: Job, budget: int) -> list[list[int]]:
    """Plain `generate`, called on `job.at_once` prompts at a time."""
    written = []
    for first in range(0, len(job.prompts), job.at_once):
        call = slice(first, first + job.at_once)
        with forcing(job.traces[call]) if job.forced else nullcontext():
            written += model.generate(
                **left_padded(job.prompts[call], model.device),
                max_new_tokens=budget,
                return_dict_in_generate=True,
                output_trace=True,
            ).traces
    return written


def time_ours(model: Any, job: Job, budget: int) -> tuple[float, list[list[int]]]:
    """The seconds and the traces. A warm engine is timed once, or it would draft from its own first run."""
    if job.warm is None:
        write_with_pencil(model, job.some_rows(1), budget=2)  # loads the kernels
        return timed(lambda: write_with_pencil(model, job, budget))
    engine = Engine(model)

    def write(prompt: list[int]) -> Any:
        sequence = engine.add_request(prompt, max_new_tokens=budget, output_trace=True)
        while engine.has_unfinished_requests():
            engine.step()
        return sequence.trace

    for prompt in job.warm.prompts:
        write(prompt)
    start = now()
    written = list(map(write, job.prompts))
    return now() - start, written


@contextmanager
def forcing(traces: list[list[int]]) -> Iterator[None]:
    """Makes each row's next token win the argmax, after the drafts are made and the forward pass has run.

    The drafter sees a forced token only once it has been written, as it would a trained model's. A logits processor
    could force tokens too, but `generate` would then choose token by token, which a trained model's run does not.
    """
    add_sequence, waiting = Engine.add_sequence, iter(traces)

    def add_forced(*args: Any, **kwargs: Any) -> Sequence:
        sequence = add_sequence(*args, **kwargs)
        sequence.expected = next(waiting)
        return sequence

    def sample_forced(chunks: list[Chunk], logits: torch.Tensor) -> Any:
        tokens = []
        for sequence, _, _, _, wanted in chunks:
            ahead = sequence.expected[sequence.generated_tokens : sequence.generated_tokens + wanted]
            tokens += ahead + [0] * (wanted - len(ahead))  # a draft may run past the end token
        logits.scatter_(1, torch.from_numpy(np.array(tokens, np.int64)[:, None]).to(logits.device), torch.inf)
        return sample(chunks, logits)

    with patch("pencil_hf.engine.engine.sample", sample_forced), patch.object(Engine, "add_sequence", add_forced):
        yield


@torch.inference_mode()
def uncached_loop(model: Any, job: Job, row: Sequence) -> float:
    """The paper's way: a forward pass over the whole reduced context for each token."""
    start = now()
    while not row.stop_reason:
        _step(model, job, row, row.context, use_cache=False)
    return now() - start


@torch.inference_mode()
def cropping_loop(model: Any, job: Job, row: Sequence) -> float:
    """Keeps the keys of C with `DynamicCache.crop`, and reads A again. Reading the prompt is not timed."""
    cache = DynamicCache()
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    caching = {name: cache, "use_cache": True}
    row.cached = len(row.context) - 1
    model(torch.tensor([row.context], device=model.device), logits_to_keep=1, **caching)
    start = now()
    while not row.stop_reason:
        if stale := cache.get_seq_length() - row.cached:
            cache.crop(-stale)
        _step(model, job, row, row.context[row.cached :], **caching)
    return now() - start


def _step(model: Any, job: Job, row: Sequence, tokens: list[int], **caching: Any) -> None:
    logits = model(torch.tensor([tokens], device=model.device), logits_to_keep=1, **caching).logits[0, -1]
    row.append(job.choose(row, int(logits.argmax()), logits))


def time_loop(loop: Loop, model: Any, job: Job) -> Timing:
    """Runs the rows one after another, at the dtype and thread count that were quickest on a short trial."""
    disable_pencil(model := copy.deepcopy(model))
    models = [model] if model.dtype == torch.float32 else [model, copy.deepcopy(model).float()]
    trial = job.sample(1, length=len(job.traces[0]))

    def seconds_on_trial(choice: tuple[Any, int]) -> float:
        with using_threads(choice[1]):
            return min(loop(choice[0], trial, trial.rows()[0]) for _ in range(2))

    threads = torch.get_num_threads()
    model, threads = min([*((each, threads) for each in models), (model, 1)], key=seconds_on_trial)
    rows = job.rows()
    with using_threads(threads):
        seconds = sum(loop(model, job, row) for row in rows)
    tokens = sum(row.generated_tokens for row in rows)
    settings = {"dtype": dtype_name(model.dtype), "threads": threads, "sampled_tokens": tokens}
    return Timing(tokens / seconds, settings, job.same([row.trace for row in rows]))
