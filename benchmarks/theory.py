"""The figures and the plot of docs/theory.md. Each run is checked against the direct simulator."""

import csv
import random
import resource
import time
from itertools import islice
from pathlib import Path

import torch
import typer

from pencil_hf.core.rule import Markers, replay
from pencil_hf.theory.turing import (
    Machine,
    Run,
    TuringTransformer,
    parse_machine,
    prompt_tokens,
    read_machine,
    step_tokens,
    trace_tokens,
)

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples" / "machines"
BB4 = "1RB1LB_1LA0LC_1RZ1LD_1RD0RA"
BB24 = "1RB2LA1RA1RA_1LB1LA3RB1RZ"
BB24_STEPS = 3_932_964
BB24_RUNNER_UP = "1RB3LA1LA1RA_2LA1RZ3RA3RB"

app = typer.Typer(help=__doc__, add_completion=False)


@app.callback()
def threads(threads: int = 1) -> None:
    torch.set_num_threads(threads)


def check(machine: Machine, run: Run) -> int:
    """Stops unless the direct simulator reaches the same state and tape. Returns the cells that it visited."""
    direct = machine.load()
    steps = sum(1 for _ in islice(machine.simulate(direct), run.steps))
    if (steps, direct.state, direct.tape) != (run.steps, run.state, run.tape):
        raise SystemExit(f"The transformer and the simulator disagree after {run.steps:,} steps.")
    return len(direct.cells)


@app.command()
def models() -> None:
    """Depth, width, parameters, exact context and speed of a few compiled machines."""
    machines = {
        "counter.tm": read_machine(EXAMPLES / "counter.tm"),
        "sort.tm": read_machine(EXAMPLES / "sort.tm", tape="ba" * 30),
        BB4: parse_machine(BB4),
        BB24_RUNNER_UP: parse_machine(BB24_RUNNER_UP),
    }
    print("| Machine | States x symbols | Layers | Width | Parameters | Exact on | Steps | Peak context | Tokens/s |")
    for name, machine in machines.items():
        transformer = TuringTransformer(machine)
        config = transformer.model.config
        transformer.run(max_steps=10)  # warms up
        started = time.process_time()
        run = transformer.run(max_steps=10_000)
        speed = run.generated_tokens / (time.process_time() - started)
        check(machine, run)
        print(
            f"| `{name}` | {len(machine.states)} x {len(machine.symbols)} "
            f"| {config.num_hidden_layers} + {len(config.sublayers) - config.num_hidden_layers} | {config.hidden_size} "
            f"| {transformer.model.num_parameters():,} | {config.max_position_embeddings:,} "
            f"| {run.steps:,} | {run.peak_context} | {round(speed, -2):,.0f} |"
        )


@app.command()
def published(table: Path) -> None:
    """Runs the machines of up to 10,000 steps in a TSV file with the columns machine, steps and nonblank."""
    rows = csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines(), delimiter="\t")
    costs = []
    for row in (row for row in rows if int(row["steps"]) <= 10_000):
        machine = parse_machine(row["machine"])
        run = TuringTransformer(machine).run()
        if (run.halted, run.steps, run.nonblank) != (True, int(row["steps"]), int(row["nonblank"])):
            raise SystemExit(f"{row['machine']} does not give the published result: {run}")
        costs.append((run.generated_tokens / run.steps, run.peak_context / check(machine, run)))
    tokens, context = map(max, zip(*costs, strict=True))
    print(f"{len(costs)} machines agree, in at most {tokens:.2f} tokens a step and {context:.2f} of context a cell")


@app.command()
def counter(steps: int = 1_000_000) -> None:
    """The binary counter's long run."""
    long_run(read_machine(EXAMPLES / "counter.tm"), steps, float("inf"))


@app.command()
def champion(cpu_seconds: float = 120) -> None:
    """The BB(2,4) champion, until it halts or the first stretch of tokens that ends past `cpu_seconds`."""
    long_run(parse_machine(BB24), BB24_STEPS, cpu_seconds)


def long_run(machine: Machine, steps: int, cpu_seconds: float) -> None:
    transformer = TuringTransformer(machine)
    started = time.process_time()
    for run in transformer.progress(max_steps=steps):
        spent = time.process_time() - started
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(
            f"{run.steps:,} steps, {run.generated_tokens:,} tokens, peak context {run.peak_context:,}, "
            f"{spent:.0f} s of CPU, {run.seconds:.0f} s in all, peak memory {memory:.0f} MB",
            flush=True,
        )
        if spent > cpu_seconds:
            break
    print(
        f"Stopped by {run.stop_reason or 'time'}: {check(machine, run):,} cells, {run.nonblank:,} non-blank, "
        f"{run.generated_tokens / spent:,.0f} tokens a CPU second. The simulator agrees."
    )


@app.command()
def limit() -> None:
    """Fills the whole exact context, on a random tape, and checks the last tokens, where rounding is largest."""
    machine = parse_machine("0 a b l 0\n0 b a l 0\n0 _ _ * halt")
    transformer = TuringTransformer(machine)
    longest = transformer.model.config.max_position_embeddings
    tape = "".join(random.Random(0).choices("ab", k=longest - 200)) + "*a"
    inputs = transformer.tokenizer(" ".join(prompt_tokens(machine, tape)), return_tensors="pt")
    output = transformer.model.generate(**inputs, pencil=True, return_dict_in_generate=True, output_trace=True)
    trace = transformer.tokenizer.convert_ids_to_tokens(output.traces[0])
    if trace != list(islice(trace_tokens(machine, tape), len(trace))):
        raise SystemExit("The transformer and the simulator disagree.")
    print(f"The last {len(trace)} tokens up to a context of {longest:,} agree; stopped by {output.stop_reasons[0]}")


@app.command()
def plot(
    path: Path = ROOT / "docs" / "images" / "turing_context.png", steps: int = 3000, overwrite: bool = False
) -> None:
    """Context against steps, from the tokens that two compiled machines generate."""
    from matplotlib import pyplot

    if path.exists() and not overwrite:
        raise SystemExit(f"{path} exists. Pass --overwrite to replace it.")
    machines = {"Binary counter": read_machine(EXAMPLES / "counter.tm"), BB24_RUNNER_UP: parse_machine(BB24_RUNNER_UP)}
    pyplot.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for panel, (name, machine) in zip(panels, machines.items(), strict=True):
        made, contexts = zip(*context_by_step(machine, steps), strict=True)
        panel.plot(made, [1 + step for step in made], color="#c2571a", label="Chain of thought: one token a step")
        panel.plot(made, contexts, color="#1f66a8", linewidth=0.6, label="PENCIL")
        panel.set(title=name, xlabel="Steps", xscale="log", yscale="log")
    panels[0].set_ylabel("Context, in tokens")
    panels[0].legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def context_by_step(machine: Machine, steps: int) -> list[tuple[int, int]]:
    """The steps made and the context's length, after each generated token."""
    transformer, spelled = TuringTransformer(machine), step_tokens(machine)
    markers = Markers.from_config(transformer.model.config)
    context = [markers.call]
    output = transformer.model.generate(
        torch.tensor([context]), pencil=True, max_new_tokens=3 * steps, return_dict_in_generate=True, output_trace=True
    )
    made, points = 0, []
    for token in output.traces[0]:
        context = replay(context, [token], markers).context
        is_step = transformer.tokenizer.convert_ids_to_tokens(token) in spelled and markers.sep not in context
        made += is_step
        points.append((made, len(context)))
    return [point for point in points if point[0] <= steps]


if __name__ == "__main__":
    app()
