"""Generation cells: traces against the three peers, and text without repeats against the stock `generate`."""

from dataclasses import dataclass, replace
from importlib.util import find_spec
from statistics import median
from typing import Any, NamedTuple

import torch

from pencil_hf.tasks.setting import Setting

from .limits import peak_rate, time_one_pass
from .loops import cropping_loop, left_padded, time_loop, uncached_loop, write_with_pencil
from .report import Result
from .timing import Timing, dtype_name, now, quickest_dtype, timed
from .workloads import Bench, Job, describe, solved_problems

TRAINED = "bundled"


class Sampling(NamedTuple):
    """How much of a job the slow contenders do."""

    points: int  # evenly spread over the traces
    stretch: int  # tokens from each point, for the stock loop; an eighth of them for the uncached one
    packed_tokens: int  # for the teacher-forced pass
    llama_rows: int


SAMPLING = {
    TRAINED: Sampling(points=16, stretch=64, packed_tokens=24_000, llama_rows=64),
    "10.6M": Sampling(points=12, stretch=24, packed_tokens=10_000, llama_rows=64),
    "135M": Sampling(points=4, stretch=8, packed_tokens=1_500, llama_rows=16),
}


def load(bench: Bench, shape: str, task: str) -> tuple[Any, Setting]:
    """The trained model as `from_pretrained` gives it, or random weights for the paper's traces."""
    if shape == TRAINED:
        return bench.trained_model()
    setting = Setting(task, "paper")
    return bench.random_model(shape, setting, quickest_dtype(bench.device)), setting


@dataclass(frozen=True)
class GenerationCell:
    """Writes the traces of `problems` problems, `at_once` in a call: whole, or `stretch` tokens of each."""

    name: str
    shape: str
    task: str
    size: int
    at_once: int
    problems: int
    stretch: int | None = None
    targets: tuple[tuple[str, float], ...] = ()

    def run(self, bench: Bench) -> Result:
        model, setting = load(bench, self.shape, self.task)
        problems = solved_problems(setting, self.size, self.problems)
        job = Job(model.config, *problems, at_once=self.at_once, forced=self.shape != TRAINED)
        length = None if bench.whole else self.stretch
        job = job.one_stretch_each(length) if length else job
        # A trained model writes what it will, and the solver's longest trace only bounds a run that never ends.
        budget = max(map(len, job.traces)) * (1 if job.forced else 2)

        write_with_pencil(model, job.some_rows(1), budget=2)  # warms up
        seconds, written = timed(lambda: write_with_pencil(model, job, budget))
        same = job.same(written) if job.forced else None
        job = replace(job, traces=written)
        timings = {"ours": Timing(job.tokens / seconds, {"dtype": dtype_name(model.dtype)}, same)}
        sampling = SAMPLING[self.shape]
        timings |= time_peers(model, job, sampling, bench)
        timings["one pass"] = time_one_pass(model, setting.new_tokenizer(), job, sampling.packed_tokens)

        peak = peak_rate(model, job)
        counts = {name: timing.same for name, timing in timings.items() if timing.same}
        strays = {name: f"{name} wrote {same} of {all_} alike" for name, (same, all_) in counts.items() if same < all_}
        # A peer that rounds the weights to go faster runs a slightly different model, which may tip a near tie.
        rounded = {name for name, timing in timings.items() if timing.settings.get("weights") in ("f16", "bf16")}
        excused = rounded if model.dtype == torch.float32 and not job.forced else set()
        return Result(
            self.name,
            f"{describe(setting, self.size)}, {self.problems} x {f'{length} tokens' if length else 'whole'}",
            job.tokens,
            timings,
            dict(self.targets),
            figures={
                "prompt_tokens": job.prompt_tokens,
                "share_of_peak": timings["ours"].tokens_per_second / peak,
                "one_pass_share": timings["one pass"].tokens_per_second / peak,
            },
            notes=[*strays.values()] or ["forced" if job.forced else "own tokens, same for all"],
            passed=strays.keys() <= excused,
        )


def time_peers(model: Any, job: Job, sampling: Sampling, bench: Bench) -> dict[str, Timing]:
    timings = {
        "uncached": time_loop(uncached_loop, model, job.sample(sampling.points, max(sampling.stretch // 8, 1))),
        "stock": time_loop(cropping_loop, model, job.sample(sampling.points, sampling.stretch)),
    }
    if find_spec("llama_cpp") and find_spec("gguf"):
        from . import llama

        if llama.runs_on(bench.device):
            rows = job if bench.whole or bench.device != "cpu" else job.some_rows(sampling.llama_rows)
            timings["llama.cpp"] = llama.time_llama(model, rows, sampling.stretch, bench.tuning_seconds)
    return timings


@dataclass(frozen=True)
class MissCell:
    """The same call with and without `pencil=True`, at a temperature that makes all words equally likely."""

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
        return Result(self.name, workload, total, {"ours": ours, "stock": stock}, {"stock": 0.95})
