"""The CUDA runner: on a GPU if there is one, and else in Triton's interpreter and through its compiler."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from generation.naive import assert_logits_are_fresh, stock_model
from generation.test_exactness import CASES, long_scripts

from pencil_hf import Engine
from pencil_hf.runners.batch import Attention

triton = pytest.importorskip("triton")
from pencil_hf.runners import cuda  # noqa: E402

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
CAN_RUN = torch.cuda.is_available() or IS_INTERPRETED


@pytest.mark.skipif(not CAN_RUN, reason="runs in the interpreter's process")
@pytest.mark.parametrize(
    ("model_type", "settings"), [("gpt2", {"n_head": 2}), ("mistral", {"sliding_window": 40, "head_dim": 24})]
)
def test_paged_attention_gives_the_stock_logits(model_type, settings, monkeypatch):
    model = stock_model(model_type, num_hidden_layers=1, **settings).to("cpu" if IS_INTERPRETED else "cuda")
    monkeypatch.setattr("pencil_hf.engine.engine.make_runner", cuda.CudaRunner)
    scripts = {prompt: [*trace[:12], 0] for prompt, trace in long_scripts().items()} | {(4, 5): CASES[4, 5]}
    assert_logits_are_fresh(model, scripts, 1e-4)


@pytest.mark.skipif(CAN_RUN, reason="the test above has run")
def test_the_same_in_tritons_interpreter():
    test = f"{Path(__file__)}::test_paged_attention_gives_the_stock_logits"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", test],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert "2 passed" in done.stdout, done.stdout[-3000:]


@pytest.mark.skipif(IS_INTERPRETED, reason="the interpreter does not compile")
@pytest.mark.parametrize(("capability", "dtype", "size"), [(90, "bf16", 128), (86, "bf16", 256), (75, "fp16", 64)])
def test_the_kernel_builds_within_a_cards_shared_memory(capability, dtype, size):
    settings = cuda.kernel_settings(Attention(32, 8, size, size, 4096, 1.0))
    options = {"num_stages": settings.pop("num_stages")}
    types = [*[f"*{dtype}"] * 4, "*i64", "*i64", "fp32", *["constexpr"] * len(settings)]
    source = triton.compiler.ASTSource(
        cuda.paged_attention, dict(zip(cuda.paged_attention.arg_names, types, strict=True)), settings
    )
    built = triton.compile(source, triton.backends.compiler.GPUTarget("cuda", capability, 32), options)
    assert built.metadata.shared <= 64 << 10


def test_a_pass_reads_nothing_back_from_the_device(monkeypatch):
    """On the meta device any such read raises. The first pass looks at its keys once, which this one is told."""
    monkeypatch.setattr(cuda, "paged_attention", {(3, 2): lambda *args, **settings: None})
    monkeypatch.setattr("pencil_hf.engine.engine.make_runner", cuda.CudaRunner)
    engine = Engine(stock_model("llama").to("meta"))
    engine.runner.key_heads.counts.update({0: 2, 1: 2})
    engine.add_request([4] * 9, pencil_drafts=False)
    engine.add_request([5], pencil_drafts=False)
    engine._take_requests()
    assert engine.runner.run(engine.scheduler.schedule()).shape == (2, 16) and engine.runner.is_packed
