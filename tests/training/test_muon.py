from copy import deepcopy

import pytest
import torch

from pencil_hf import has_fast_bfloat16
from pencil_hf.training.muon import MuonWithAdamW

SHAPES = [(48, 16), (16, 16), (48, 16), (16, 64), (16,)]


def stock_optimizers(weights):
    return [
        torch.optim.Muon(weights[:-1], lr=0.01, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(weights[-1:], lr=0.01, betas=(0.9, 0.98), weight_decay=0.0, fused=True),
    ]


def moves(weights, optimizers, seed):
    before, generator = deepcopy(weights), torch.Generator().manual_seed(seed)
    for _ in range(4):
        for weight in weights:
            weight.grad = torch.randn(weight.shape, generator=generator)
        for optimizer in optimizers:
            optimizer.step()
    return [weight - old for weight, old in zip(weights, before, strict=True)]


@pytest.mark.parametrize("in_bfloat16", [False, True])
@pytest.mark.parametrize("resumed", [False, True])
def test_muon_moves_as_torchs_does_and_continues_from_its_state(monkeypatch, in_bfloat16, resumed):
    monkeypatch.setattr("pencil_hf.training.muon.has_fast_bfloat16", lambda _: in_bfloat16)
    torch.manual_seed(0)
    theirs = [torch.nn.Parameter(10 * torch.randn(shape)) for shape in SHAPES]
    stock = stock_optimizers(theirs)
    if resumed:
        moves(theirs, stock, seed=1)
    ours = deepcopy(theirs)
    optimizer = MuonWithAdamW(ours[:-1], ours[-1:], lr=0.01)
    if resumed:  # as 0.2.0 saved it
        saved = torch.optim.Optimizer([part.param_groups[0] for part in stock], {})
        saved.state = {**stock[0].state, **stock[1].state}
        optimizer.load_state_dict(deepcopy(saved.state_dict()))

    for move, expected in zip(moves(ours, [optimizer], seed=2), moves(theirs, stock, seed=2), strict=True):
        assert (move - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("native", [False, True])
def test_a_device_may_be_given_by_its_name(monkeypatch, native):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    assert has_fast_bfloat16("cpu") is has_fast_bfloat16(torch.device("cpu")) is native
