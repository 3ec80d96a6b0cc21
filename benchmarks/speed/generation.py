"""Generation cells: traces against the three peers, and text without repeats against the stock `generate`."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from importlib.util import find_spec
from statistics import median
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from pencil_hf.core.generate import plain_decode
from pencil_hf.runners.cpu.runner import CpuRunner
from pencil_hf.runners.packed import PackedRunner
from pencil_hf.runners.padded import PaddedRunner
from pencil_hf.tasks.setting import Setting

from .loops import cropping_loop, left_padded, time_loop, time_ours, uncached_loop
from .ngrams import NgramProposer
from .report import Result
from .timing import Timing, dtype_name, now, quickest_dtype
from .workloads import Bench, Job, describe, solved_problems

TRAINED, LLM = "bundled", "SmolLM2"


class Sampling(NamedTuple):
    """How much of a job the slow contenders do."""

    points: int  # evenly spread over the traces
    stretch: int  # tokens from each point, for the stock loop; an eighth of them for the uncached one
    llama_rows: int
    trial: int  # tokens on which each of llama.cpp's settings is tried


SAMPLING = {
    TRAINED: Sampling(points=16, stretch=64, llama_rows=64, trial=8192),
    "10.6M": Sampling(points=12, stretch=24, llama_rows=64, trial=1024),
    "135M": Sampling(points=4, stretch=8, llama_rows=16, trial=256),
    LLM: Sampling(points=4, stretch=8, llama_rows=16, trial=256),
}


def load(bench: Bench, shape: str, task: str) -> tuple[Any, Setting]:
    """The trained model as `from_pretrained` gives it, or random weights for the paper's traces."""
    if shape == TRAINED:
        return bench.trained_model()
    setting = Setting(task, "paper")
    return bench.random_model(shape, setting, quickest_dtype(bench.device)), setting


@dataclass(frozen=True)
class GenerationCell:
    """Writes the traces of `problems` problems, `at_once` in a call: whole, or `stretch` tokens of each.

    A trained model writes its own tokens, so its stretch is the start of the trace.
    """

    name: str
    shape: str
    task: str
    size: int
    at_once: int
    problems: int
    stretch: int | None = None
    warm: int = 0  # problems that a long-lived engine has solved before

    def run(self, bench: Bench) -> Result:
        model, job, workload, budget = self.prepare(bench)
        seconds, written = time_ours(model, job, budget)
        same = job.same(written) if job.forced else None
        job = replace(job, traces=written)
        timings = {"ours": Timing(job.tokens / seconds, {"dtype": dtype_name(model.dtype)}, same)}
        sampling = SAMPLING[self.shape]
        timings |= time_peers(model, job, sampling, bench)
        counts = {name: timing.same for name, timing in timings.items() if timing.same}
        strays = {name: f"{name} wrote {same} of {all_} alike" for name, (same, all_) in counts.items() if same < all_}
        # A peer that rounds the weights to go faster runs a slightly different model, which may tip a near tie.
        rounded = {name for name, timing in timings.items() if timing.settings.get("weights") in ("f16", "bf16")}
        # In 16 bits any other order of operations may do that.
        excused = set() if job.forced else rounded if model.dtype == torch.float32 else set(timings)
        notes = [*strays.values()] or ["forced" if job.forced else "own tokens, same for all"]
        notes += [
            f"{name}'s tuning was cut short"
            for name, each in timings.items()
            if not each.settings.get("is_tuned", True)
        ]
        return Result(
            self.name,
            workload,
            job.tokens,
            timings,
            notes=notes,
            passed=strays.keys() <= excused,
        )

    def prepare(self, bench: Bench) -> tuple[Any, Job, str, int]:
        """The model, the job, its description, and a budget that only bounds a run which never ends."""
        if self.shape == LLM:
            model, prompts = bench.fine_tuned_model(self.problems + self.warm)
            name, traces = "shifting a code", [[0] * 2500] * len(prompts)  # Only their length is used.
        else:
            model, setting = load(bench, self.shape, self.task)
            name, (prompts, traces) = (
                describe(setting, self.size),
                solved_problems(setting, self.size, self.problems + self.warm),
            )
        forced = self.shape not in (TRAINED, LLM)
        job = Job(model.config, prompts[: self.problems], traces[: self.problems], self.at_once, forced)
        if self.warm:
            job = replace(job, warm=replace(job, prompts=prompts[self.problems :], traces=traces[self.problems :]))
        length = None if bench.whole else self.stretch
        job = job.one_stretch_each(length) if length and forced else job
        workload = f"{name}, {self.problems} x {f'{length} tokens' if length else 'whole'}"
        return model, job, workload, max(map(len, job.traces)) if forced else length or 2 * max(map(len, traces))


def time_peers(model: Any, job: Job, sampling: Sampling, bench: Bench) -> dict[str, Timing]:
    timings = {
        "uncached": time_loop(uncached_loop, model, job.sample(sampling.points, max(sampling.stretch // 8, 1))),
        "stock": time_loop(cropping_loop, model, job.sample(sampling.points, sampling.stretch)),
    }
    if find_spec("llama_cpp") and find_spec("gguf"):
        from . import llama

        if llama.runs_on(bench.device):
            rows = job if bench.whole or bench.device != "cpu" else job.some_rows(sampling.llama_rows)
            timings["llama.cpp"] = llama.time_llama(model, rows, sampling.trial, bench.tuning_seconds)
    return timings


@dataclass(frozen=True)
class MissCell:
    """The same call with and without the rule, at a temperature that makes all words equally likely."""

    name: str
    shape: str
    at_once: int
    tokens: int
    rounds: int = 3
    prompt_tokens: int = 16

    def run(self, bench: Bench) -> Result:
        model, _ = load(bench, self.shape, "sat")
        special = [model.config.eos_token_id, *model.config.pencil.values()]
        torch.manual_seed(0)
        prompts = torch.randint(max(special) + 1, model.config.vocab_size, (self.at_once, self.prompt_tokens))
        arguments = {"do_sample": True, "temperature": 1e6, "top_k": 0, "suppress_tokens": special, "use_cache": True}
        arguments |= left_padded(prompts.tolist(), model.device)

        def seconds(pencil: bool, tokens: int) -> float:
            start = now()
            output = model.generate(**arguments, pencil=pencil, max_new_tokens=tokens, return_dict_in_generate=True)
            if output.sequences.shape[1] != self.prompt_tokens + tokens:
                raise RuntimeError(f"generate(pencil={pencil}) stopped before {tokens} tokens")
            return now() - start

        # The two take turns, so that a change in the machine's load touches both. The first round warms up.
        rounds = [(seconds(True, tokens), seconds(False, tokens)) for tokens in [2] + [self.tokens] * self.rounds]
        total, settings = self.at_once * self.tokens, {"dtype": dtype_name(model.dtype)}
        ours, stock = (Timing(total / median(column), settings) for column in zip(*rounds[1:], strict=True))
        workload = f"random words, {self.at_once} x {self.tokens} tokens"
        return Result(self.name, workload, total, {"ours": ours, "stock": stock})


@dataclass(frozen=True)
class AblationCell:
    """What each mechanism buys: the rate of a cell with all of them, over its rate with that one taken away."""

    name: str
    cell: GenerationCell

    def run(self, bench: Bench) -> Result:
        model, job, workload, budget = self.cell.prepare(bench)
        removals = {
            "ours": [],
            "no drafts": [patch.object(PaddedRunner, "speculates", False)],
            "plain n-grams": [patch("pencil_hf.engine.engine.make_proposer", lambda runner: NgramProposer())],
            "not compiled": [patch.object(CpuRunner, "run", PackedRunner.run)],
            "padded": [patch("pencil_hf.engine.engine.make_runner", PaddedRunner)],
            "saved code": [patch.dict(model.generate.keywords, decode=plain_decode)],
        }
        timings, tokens = {}, {}
        for name, patches in removals.items():
            with ExitStack() as stack:
                for each in patches:
                    stack.enter_context(each)
                # The saved code runs one row at a time, so more rows would tell nothing new.
                seconds, written = time_ours(model, job.some_rows(1) if name == "saved code" else job, budget)
            tokens[name] = sum(map(len, written))
            timings[name] = Timing(tokens[name] / seconds, {})
        return Result(self.name, workload, tokens["ours"], timings)
