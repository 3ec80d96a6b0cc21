import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from distributed import worker
from safetensors.torch import load_file

pytestmark = pytest.mark.xdist_group("processes")


def launch(folder, *scenarios):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    # --multi_gpu is how accelerate starts several processes without MPI; the worker keeps them on the CPU.
    options = f"--multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port}".split()
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])])
    # Left to itself accelerate names the device "cpu:0", to which transformers 5.17 cannot load a checkpoint.
    settings = {"PYTHONPATH": os.pathsep.join(paths), "OMP_NUM_THREADS": "1", "ACCELERATE_TORCH_DEVICE": "cpu"}
    return subprocess.run(
        [sys.executable, "-m", "accelerate.commands.launch", *options, worker.__file__, folder, *scenarios],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        timeout=900,
    )


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.fixture(scope="module")
def two(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    first = launch(folder, "ddp", "streaming", "uneven_stream", "unbroken", "killed")
    assert "SIGKILL" in first.stderr, first.stderr[-4000:]
    assert [path.name for path in (folder / "killed").glob("checkpoint-*")] == ["checkpoint-3"]
    second = launch(folder, "resumed", "fsdp")
    assert second.returncode == 0, second.stderr[-4000:]
    return folder


@pytest.fixture(scope="module")
def one(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    worker.ddp(folder)
    return folder


@pytest.mark.parametrize("scenario", ["ddp", "streaming", "fsdp"])
def test_two_processes_give_the_gradient_of_one(one, two, scenario, tmp_path):
    start = worker.trainer_for(tmp_path).model.state_dict()
    expected, actual = (
        {name: start[name] - weight for name, weight in weights(folder).items()} for folder in (one, two / scenario)
    )
    assert all(gradient.abs().max() > 1e-3 for gradient in expected.values())
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)
    assert (two / scenario / "custom_generate/generate.py").exists()


def test_processes_stay_in_step_on_uneven_shards(two):
    first, second = (torch.load(two / f"uneven_stream/process-{index}.pt") for index in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_two_processes_evaluate(one, two):
    alone, together = (json.loads((folder / "eval_results.json").read_text()) for folder in (one, two / "ddp"))
    assert together["eval_loss"] == pytest.approx(alone["eval_loss"], rel=1e-5)


def test_a_killed_run_resumes_to_the_same_weights(two):
    torch.testing.assert_close(weights(two / "killed"), weights(two / "unbroken"), rtol=0, atol=0)
