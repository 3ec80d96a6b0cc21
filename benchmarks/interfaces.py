"""Times each public function and command on a small input, a usual one and ten times that.

python -m benchmarks.interfaces [GROUP ...]

The groups are functions, generation, language-models, commands and own-task. Each cell is `size: seconds`.
"""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from random import Random

import datasets
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from transformers.utils import logging

import pencil_hf as pencil
from pencil_hf.solving import Solver
from pencil_hf.tasks import TASKS

COMMAND = (sys.executable, "-m", "pencil_hf")
TASK = Path(__file__).parents[1] / "examples/tasks/expressions.py"
LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def seconds(action, repeats=1) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            action()
        times.append(time.perf_counter() - start)
    return min(times)


def report(name: str, sizes, prepare, repeats=1) -> None:
    """`prepare(size)` is not timed, and returns what is."""
    print(f"| {name} |", *(f"{size:,}: {seconds(prepare(size), repeats):.3f} |" for size in sizes), flush=True)


def shell(*arguments, program=COMMAND):
    def run():
        ended = subprocess.run([*program, *map(str, arguments)], capture_output=True, text=True, check=False)
        if ended.returncode and "exact check shows" not in ended.stdout:  # a model's slip is timed like an answer
            raise RuntimeError(ended.stderr)

    return run


def report_option(name: str, option: str, sizes, arguments, label="") -> None:
    """A command at each value of its option. `arguments(size)` gives the rest of its line."""
    report(f"`pencil {name} {option}`{label}", sizes, lambda n: shell(name, *arguments(n), option, n))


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

    def reduce(tokens):
        return partial(pencil.reduce, tokenizer.encode(prompt + step * (tokens // 10)), model.config)

    def forward(tokens):
        inputs = tokenizer(prompt + step * (tokens // 10), return_tensors="pt")
        return torch.no_grad()(partial(model, **inputs))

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
    report("`reduce`, tokens", tokens, reduce)
    report("`word_tokenizer`, tokens", tokens, lambda n: partial(pencil.word_tokenizer, rows(n)))
    report("`forward`, tokens", (100, 10_000, 100_000), forward)
    report("`disable_pencil`, calls", [1], lambda _: partial(pencil.disable_pencil, model))


def generation(folder: Path) -> None:
    solver = Solver.load("sat")
    setting, model, tokenizer = solver.setting, solver.model, solver.tokenizer

    def formulas(count):
        rng = Random(count)
        return [TASKS["sat"].paper_problem(rng, 8) for _ in range(count)]

    def rows(count):
        texts = ((setting.prompt(formula)[1:], setting.completion(formula)[:-1]) for formula in formulas(count))
        return [{"prompt": " ".join(prompt), "completion": " ".join(trace)} for prompt, trace in texts]

    def step_through(prompts):
        engine = pencil.Engine(model)
        for prompt in prompts:
            engine.add_request(tokenizer.encode(prompt))
        while engine.has_unfinished_requests():
            engine.step()

    counts = (1, 20, 200)
    solver.run(formulas(2))  # loads the compiled kernels
    report("`generate`, formulas of 8 variables", counts, lambda n: partial(solver.run, formulas(n)))
    report("`Engine`, the same", counts, lambda n: partial(step_through, [row["prompt"] for row in rows(n)]))
    report("`evaluate`, the same", counts, lambda n: partial(pencil.evaluate, model, tokenizer, rows(n)))


def language_models(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(LLM)
    stand_in = LlamaConfig(vocab_size=len(tokenizer), hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    stand_in.max_position_embeddings = 8192
    pencil.enable_pencil(AutoModelForCausalLM.from_config(stand_in), tokenizer)
    rng = Random(0)

    def thought(paragraphs):
        return "\n\n".join(f"Then we add {rng.randrange(1000)} and look again. " * 8 for _ in range(paragraphs))

    def thoughts(count, paragraphs=25):
        return [{"prompt": "Add up.", "reasoning": thought(paragraphs), "answer": "7"} for _ in range(count)]

    def turns(count):
        reply = {"role": "assistant", "content": f"[CALL]{thought(1)}[SEP]It is 7.[RETURN]"}
        return [{"role": "user", "content": "And now?"}, reply] * count

    def chats(count, length):
        return [{"messages": turns(length)} for _ in range(count)]

    def command(count):
        (path := folder / f"thoughts{count}.jsonl").write_text("\n".join(map(json.dumps, thoughts(count))))
        return shell("convert", path, folder / f"traces{count}.jsonl", "--tokenizer", LLM)

    convert, tokenize = (partial(each, tokenizer=tokenizer) for each in (pencil.convert_cot, pencil.tokenize_traces))
    report("`convert_cot`, thoughts of 25 paragraphs", (1, 20, 200), lambda n: partial(convert, thoughts(n)))
    report("`convert_cot`, paragraphs of one", (25, 500, 5000), lambda n: partial(convert, thoughts(1, n)))
    report("`pencil convert`, thoughts", (1, 20, 200), command)
    report("`tokenize_traces`, chats of 2 turns", (1, 100, 1000), lambda n: partial(tokenize, chats(n, 2)))
    report("`tokenize_traces`, turns of one", (1, 30, 300), lambda n: partial(tokenize, chats(1, n)))
    report("`chat_prompt_ids`, turns", (1, 30, 300), lambda n: partial(pencil.chat_prompt_ids, tokenizer, turns(n)))


def own_task(folder: Path) -> None:
    own = partial(report_option, label=", own task")
    own("data", "--count", (10, 1000, 10_000), lambda n: [TASK, folder / f"own{n}.jsonl"])
    own("train", "--steps", (20, 200), lambda n: [TASK, "--output", folder / f"run{n}"])
    own("eval", "--count", (1, 20, 200), lambda n: [folder / "run200", "--task", TASK, "--sizes", 3])
    report("`pencil view`, own task", [1], lambda _: shell("view", TASK, "--output", folder / "own.html"))


def commands(folder: Path) -> None:
    def files(count):
        rng, paths = Random(count), [folder / f"{count}-{index}.cnf" for index in range(count)]
        for path in paths:
            clauses = TASKS["sat"].paper_problem(rng, 6).clauses
            path.write_text(f"p cnf 6 {len(clauses)}\n" + "".join(f"{a} {b} {c} 0\n" for a, b, c in clauses))
        return paths

    imports = "import transformers.models.gpt2.modeling_gpt2, transformers.models.auto.tokenization_auto"
    report("`pencil --help`", [1], lambda _: shell("--help"), repeats=3)
    report("Importing transformers' GPT-2", [1], lambda _: shell("-c", imports, program=[sys.executable]), repeats=2)
    report("`pencil solve`, files", (1, 20, 200), lambda n: shell("solve", *files(n)))
    uncompiled = ("env", f"NUMBA_CACHE_DIR={folder / 'kernels'}", *COMMAND)
    report("The same, before Numba has compiled", [1], lambda n: shell("solve", *files(n), program=uncompiled))
    report("`pencil view`, files", [1], lambda n: shell("view", *files(n), "--output", folder / "page.html"))
    report_option("data", "--count", (10, 1000, 10_000), lambda n: ["sat", folder / f"{n}.jsonl"])
    report_option("eval", "--count", (1, 20, 200), lambda n: ["qbf", "--sizes", 5])
    report_option("train", "--steps", (1, 20), lambda n: ["sat", "--sizes", "3-5", "--output", folder / f"sat{n}"])
    beavers = {6: "1RB1LB_1LA1RZ", 1035: "1RB1LC_0LA1RE_0LD0LB_1RA1RZ_1LA0RE", 7195: "1RB3LA1LA1RA_2LA1RZ3RA3RB"}
    report("`pencil turing`, steps", beavers, lambda n: shell("turing", beavers[n]))


if __name__ == "__main__":
    logging.disable_progress_bar()
    datasets.disable_progress_bars()
    groups = {f.__name__.replace("_", "-"): f for f in (functions, generation, language_models, commands, own_task)}
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or groups:
            groups[name](Path(scratch))
