"""Times each public function and command on a small input, a usual one and ten times that.

python -m benchmarks.interfaces
"""

import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from random import Random

from transformers.utils import logging

import pencil_hf as pencil
from pencil_hf.solving import Solver
from pencil_hf.tasks import TASKS

COMMAND = Path(sys.executable).with_name("pencil")


def seconds(action, repeats=1) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)


def report(name: str, sizes, prepare, repeats=1) -> None:
    """`prepare(size)` is not timed, and returns what is."""
    print(f"| {name} |", *(f"{size:,}: {seconds(prepare(size), repeats):.3f} |" for size in sizes), flush=True)


def shell(*arguments):
    return lambda: subprocess.run(list(map(str, arguments)), check=True, capture_output=True)


@pencil.traced
def count_down(n):
    return pencil.tail_call(count_down, n - 1) if n else 0


def functions(folder: Path) -> None:
    solver = Solver.load("sat")
    model, tokenizer = solver.model, solver.tokenizer
    prompt, step = "#1 end <|endofprompt|>", " [CALL] #1 x1 open x2 open+ #2 end [SEP] [RETURN]"
    # The step comes back to the same context, which only a model that samples can leave.
    tokenize, dry_run = (partial(each, sampled=True) for each in (pencil.tokenize_traces, pencil.dry_run))

    def rows(tokens):
        return [{"prompt": prompt, "completion": step * (tokens // 10)}]

    def record(calls):
        with pencil.Trace() as trace:
            count_down(calls)
        return str(trace)

    def collate(tokens):
        windows = list(tokenize(rows(tokens), tokenizer))
        return lambda: [collator([window]) for window in windows]

    def solve(count):
        rng = Random(count)
        problems = [TASKS["sat"].varied_problem(rng, 8) for _ in range(count)]
        return lambda: solver.run(problems)

    tokens = (100, 100_000, 1_000_000)
    report("`enable_pencil`, calls", [1], lambda _: lambda: pencil.enable_pencil(model, tokenizer))
    report("`save_pretrained`, calls", [1], lambda _: lambda: model.save_pretrained(folder / "saved"))
    collator = pencil.PencilCollator(tokenizer, model)
    tokenize(rows(10), tokenizer)  # imports datasets
    report("`Trace` and `traced`, calls", tokens, lambda n: lambda: record(n))
    report("`escape`, tokens", tokens, lambda n: lambda: pencil.escape(step * (n // 10)))
    report("`dry_run`, tokens", tokens, lambda n: lambda: dry_run(rows(n), tokenizer))
    report("`tokenize_traces`, tokens", tokens, lambda n: lambda: tokenize(rows(n), tokenizer))
    report("`PencilCollator`, tokens", tokens, collate)
    report("`view`, tokens", tokens, lambda n: lambda: pencil.view(tokenizer, prompt, step * (n // 10)))
    report("`generate`, formulas of 8 variables", (1, 20, 200), solve)


def commands(folder: Path) -> None:
    def files(count):
        rng, paths = Random(count), [folder / f"{count}-{index}.cnf" for index in range(count)]
        for path in paths:
            clauses = TASKS["sat"].paper_problem(rng, 6).clauses
            path.write_text(f"p cnf 6 {len(clauses)}\n" + "".join(f"{a} {b} {c} 0\n" for a, b, c in clauses))
        return paths

    imports = "import transformers.models.gpt2.modeling_gpt2, transformers.models.auto.tokenization_auto"
    report("`pencil --help`", [1], lambda _: shell(COMMAND, "--help"), repeats=3)
    report("Importing torch and transformers' GPT-2", [1], lambda _: shell(sys.executable, "-c", imports), repeats=2)
    report("`pencil solve`, files", (1, 20, 200), lambda n: shell(COMMAND, "solve", *files(n)))
    report("`pencil view`, files", [1], lambda n: shell(COMMAND, "view", *files(n), "--output", folder / "page.html"))
    for name, option, sizes, arguments in [
        ("data", "--count", (10, 1000, 10_000), lambda n: ["sat", folder / f"{n}.jsonl"]),
        ("eval", "--count", (1, 20, 200), lambda n: ["qbf", "--sizes", 5]),
        ("train", "--steps", (1, 20), lambda n: ["sat", "--sizes", "3-5", "--output", folder / f"run{n}"]),
    ]:
        prepared = {n: shell(COMMAND, name, *arguments(n), option, n) for n in sizes}
        report(f"`pencil {name} {option}`", sizes, prepared.get)
    beavers = {6: "1RB1LB_1LA1RZ", 1035: "1RB1LC_0LA1RE_0LD0LB_1RA1RZ_1LA0RE", 7195: "1RB3LA1LA1RA_2LA1RZ3RA3RB"}
    report("`pencil turing`, steps", beavers, lambda n: shell(COMMAND, "turing", beavers[n]))


if __name__ == "__main__":
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        functions(Path(scratch))
        commands(Path(scratch))
