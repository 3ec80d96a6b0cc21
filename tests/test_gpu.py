"""The fast paths of a CUDA GPU against the oracle, which runs on the CPU in float64."""

import copy
from random import Random

import pytest
import torch
from generation.naive import assert_logits_are_fresh, random_trace, stock_model
from generation.test_exactness import CASES, long_scripts
from oracle import gradient, per_sequence_loss
from tiny import MARKERS
from transformers import Trainer, TrainingArguments, default_data_collator

from pencil_hf import Engine
from pencil_hf.training.flex import flex_kernel

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
GPU = torch.device("cuda", 0)
WINDOW = 40
MODELS = {
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gpt_neox": {},
    "llama": {},
    "qwen3": {"head_dim": 128},
    "mistral": {"sliding_window": WINDOW, "head_dim": 24},
    "gemma3_text": {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]},
    "mixtral": {"sliding_window": None},
}


@pytest.mark.parametrize(
    ("model_type", "dtype", "tolerance"),
    [(name, torch.float32, 1e-4) for name in MODELS]
    + [("qwen3", torch.float16, 0.02), ("qwen3", torch.bfloat16, 0.1), ("llama", torch.float64, 1e-5)],
)
def test_generation_gives_the_logits_of_each_reduced_context(model_type, dtype, tolerance, caplog):
    caplog.set_level("INFO", "pencil_hf")
    model = stock_model(model_type, dtype, **MODELS[model_type])
    reference = copy.deepcopy(model).to(torch.float32 if model_type == "mixtral" else torch.float64)
    assert_logits_are_fresh(model.to(GPU), long_scripts() | CASES, tolerance, reference, every=3)
    assert type(Engine(model).runner).__name__ == ("PaddedRunner" if dtype == torch.float64 else "CudaRunner")
    assert "padded batches" not in caplog.text


@pytest.mark.parametrize(
    ("model_type", "length", "settings", "tolerance"),
    [
        ("gpt2", 400, {}, 1e-4),
        ("llama", 20, {}, 1e-4),
        ("mistral", 400, {"gradient_checkpointing": True}, 1e-4),
        ("qwen3", 400, {"bf16": True}, 0.05),
    ],
)
def test_a_step_of_trainer_follows_the_papers_gradient(model_type, length, settings, tolerance, tmp_path, recwarn):
    model = stock_model(model_type, **MODELS[model_type])
    traces = [[4, 5, *random_trace(Random(seed), length)][:length] for seed in range(3)]
    rows = [{"input_ids": trace, "labels": [-100, *trace[1:]]} for trace in traces]
    reference = copy.deepcopy(model).double()
    expected = gradient(reference, per_sequence_loss(reference, rows, MARKERS))

    # One step of plain descent at rate 1 moves the weights by the gradient.
    descent = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "save_strategy": "no"}
    flex_kernel.cache_clear()
    trainer = Trainer(model, TrainingArguments(tmp_path, **descent, **settings), default_data_collator, rows)
    trainer.train()
    before, after = (torch.nn.utils.parameters_to_vector(each.parameters()) for each in (reference, model))
    assert after.device == GPU and (before - after.cpu() - expected).norm() < tolerance * expected.norm()
    assert flex_kernel.cache_info().currsize and not [each for each in recwarn if "FlexAttention" in str(each.message)]
