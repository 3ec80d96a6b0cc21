"""`python -m benchmarks`: the table of docs/speed.md."""

import platform
import sys
import time
import traceback
from enum import StrEnum
from math import inf
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer

from .speed import timing
from .speed.cells import select
from .speed.report import Result, summary, table
from .speed.timing import dtype_name, peak_flops
from .speed.workloads import Bench

app = typer.Typer(add_completion=False)


class Device(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


@app.command()
def main(
    cells: Annotated[list[str] | None, typer.Argument(help="Such as train or 'generate/*/*/64'. Default: all.")] = None,
    device: Device = Device.cpu,
    threads: Annotated[int | None, typer.Option(min=1, help="Default: PyTorch's choice.")] = None,
    cpu_time: Annotated[
        bool, typer.Option("--cpu-time", help="One thread, by its CPU time: for a busy machine.")
    ] = False,
    model: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="A trained SAT model. Default: the bundled one.")
    ] = None,
    whole: Annotated[bool, typer.Option("--whole", help="Write whole traces in every cell. Much slower.")] = False,
    runs: Annotated[int, typer.Option(min=1, help="Run each cell this often, and keep the medians.")] = 1,
    tuning_seconds: Annotated[float, typer.Option(min=0, help="Cut llama.cpp's tuning short, in each cell.")] = inf,
    out: Annotated[Path | None, typer.Option(help="A new file. Default: runs/speed/<time>.jsonl.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a cell, and no table.")] = False,
    names: Annotated[bool, typer.Option("--list", help="Only list the cells.")] = False,
    show: Annotated[Path | None, typer.Option(exists=True, dir_okay=False, help="Only print saved results.")] = None,
) -> None:
    """Checks exactness, then times generation and training against their peers. Exits with 1 if a cell fails."""
    try:
        chosen = select(cells or [])
        if names or show:
            print(table(read_results(show)) if show else "\n".join(cell.name for cell in chosen))
            return
        if device is Device.cuda and not torch.cuda.is_available():
            raise ValueError("--device cuda needs a GPU, and PyTorch sees none")
        if cpu_time and (device is Device.cuda or (threads or 1) > 1):
            raise ValueError("--cpu-time times one thread on the CPU")
        out = out or Path("runs/speed", time.strftime("%Y%m%d-%H%M%S.jsonl"))
        out.parent.mkdir(parents=True, exist_ok=True)
        saved = out.open("x", encoding="utf-8")
    except (ValueError, OSError) as error:
        raise SystemExit(f"error: {error}") from None

    torch.set_num_threads(1 if cpu_time else threads or torch.get_num_threads())
    timing.clock = time.process_time if cpu_time else time.perf_counter
    transformers.logging.disable_progress_bar()
    bench, machine = Bench(device.value, model, whole, tuning_seconds), describe_machine(device.value)
    print(f"{machine}\nSaving each cell to {out}", file=sys.stderr)
    results = []
    with saved:
        for cell in chosen:
            results.append(result := summary([run_cell(cell, bench) for _ in range(runs)]))
            result.machine = machine
            print(result.to_json(), file=saved, flush=True)
            if as_json:
                print(result.to_json(), flush=True)
    if not as_json:
        print(table(results))
    if not all(result.passed for result in results):
        raise typer.Exit(1)


def run_cell(cell: Any, bench: Bench) -> Result:
    """A cell that raises is reported as failed, so that it does not cost the rest of a long run."""
    start = time.perf_counter()
    try:
        result = cell.run(bench)
    except Exception as error:
        traceback.print_exc()
        result = Result(cell.name, "", 0, notes=[repr(error)[:200]], passed=False)
    print(f"{cell.name}: {time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True)
    return result


def read_results(path: Path) -> list[Result]:
    results = []
    for number, line in enumerate(path.read_text(encoding="utf-8-sig").splitlines(), 1):
        try:
            results += [Result.from_json(line)] if line.strip() else []
        except ValueError, KeyError, TypeError:
            raise ValueError(f"{path}, line {number}: not a result that this command saved") from None
    return results


def describe_machine(device: str) -> dict[str, Any]:
    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    dtypes = (torch.float32, torch.bfloat16)
    return {
        "device": processor if device == "cpu" else torch.cuda.get_device_name(),
        "threads": torch.get_num_threads(),
        "clock": timing.clock.__name__,
        "peak_gflops": {dtype_name(dtype): round(peak_flops(device, dtype) / 1e9) for dtype in dtypes},
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }


if __name__ == "__main__":
    app()
