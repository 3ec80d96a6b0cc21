"""The optimizer for small models. `torch.optim.Muon` always computes in bfloat16, which most CPUs only emulate."""

import torch
from transformers import PreTrainedModel

from .precision import has_fast_bfloat16

MOMENTUM, WEIGHT_DECAY = 0.95, 0.01
ITERATIONS, QUINTIC = 5, (3.4445, -4.775, 2.0315)  # of Newton-Schulz, from Jordan et al. (2024)
ADAMW_RMS = 0.2  # updates of this size let one learning rate serve both optimizers


def orthogonalized(matrix: torch.Tensor) -> torch.Tensor:
    """The matrix with every singular value brought near to 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    linear, cubic, quintic = QUINTIC
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(ITERATIONS):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix


class MuonWithAdamW(torch.optim.Optimizer):
    """Muon for the matrices inside the blocks and AdamW for the rest, as the one optimizer that `Trainer` takes."""

    def __init__(self, matrices: list[torch.nn.Parameter], others: list[torch.nn.Parameter], lr: float) -> None:
        self.adamw = torch.optim.AdamW(others, lr=lr, betas=(0.9, 0.98), weight_decay=0.0, fused=True)
        super().__init__([{"params": matrices, "weight_decay": WEIGHT_DECAY}, *self.adamw.param_groups], {"lr": lr})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        matrices, others = self.param_groups
        for matrix in matrices["params"]:
            if matrix.grad is not None:
                matrix.mul_(1 - matrices["lr"] * matrices["weight_decay"])
                rate = matrices["lr"] * ADAMW_RMS * max(matrix.shape) ** 0.5
                matrix.sub_(self._direction(matrix, matrix.grad), alpha=rate)
        # Loading a checkpoint replaces the groups and the state, so AdamW is handed them at each step.
        self.adamw.param_groups, self.adamw.state = [others], self.state
        self.adamw.step()

    def _direction(self, matrix: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        state = self.state[matrix]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(gradient)
        nesterov = gradient.lerp(state["momentum_buffer"].lerp_(gradient, 1 - MOMENTUM), MOMENTUM)
        return orthogonalized(nesterov.bfloat16() if has_fast_bfloat16(matrix.device) else nesterov.float())


def muon(model: PreTrainedModel, lr: float = 2e-3) -> torch.optim.Optimizer:
    """The optimizer for a small model: `Trainer(..., optimizers=(muon(model), None))`."""
    tables = {id(model.get_input_embeddings().weight), id(model.get_output_embeddings().weight)}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices = [parameter for parameter in trained if parameter.ndim == 2 and id(parameter) not in tables]
    others = [parameter for parameter in trained if parameter.ndim != 2 or id(parameter) in tables]
    return MuonWithAdamW(matrices, others, lr)
