"""The optimizer for small models. `torch.optim.Muon` always computes in bfloat16, which most CPUs only emulate."""

from collections import defaultdict

import torch
from transformers import PreTrainedModel

from .precision import has_fast_bfloat16

MOMENTUM, WEIGHT_DECAY = 0.95, 0.01
ITERATIONS, QUINTIC = 5, (3.4445, -4.775, 2.0315)  # of Newton-Schulz, from Jordan et al. (2024)
ADAMW_RMS = 0.2  # updates of this size let one learning rate serve both optimizers


def orthogonalized(stack: torch.Tensor) -> torch.Tensor:
    """Each matrix of the stack, with every singular value brought near to 1."""
    if stack.shape[1] > stack.shape[2]:
        return orthogonalized(stack.mT).mT
    linear, cubic, quintic = QUINTIC
    stack = stack / torch.linalg.matrix_norm(stack, keepdim=True).clamp(min=1e-7)
    for _ in range(ITERATIONS):
        gram = stack @ stack.mT
        stack = stack.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), stack, beta=linear)
    return stack


class MuonWithAdamW(torch.optim.Optimizer):
    """Muon for the matrices inside the blocks and AdamW for the rest, as the one optimizer that `Trainer` takes."""

    def __init__(self, matrices: list[torch.nn.Parameter], others: list[torch.nn.Parameter], lr: float) -> None:
        self.adamw = torch.optim.AdamW(others, lr=lr, betas=(0.9, 0.98), weight_decay=0.0, fused=True)
        super().__init__([{"params": matrices, "weight_decay": WEIGHT_DECAY}, *self.adamw.param_groups], {"lr": lr})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        matrices, others = self.param_groups
        alike = defaultdict(list)  # stacked, since a GPU's time goes to launching kernels
        for matrix in matrices["params"]:
            if matrix.grad is not None:
                alike[matrix.shape, matrix.device].append(matrix)
        for (shape, device), group in alike.items():
            stack = torch.stack([self._nesterov(matrix, matrix.grad) for matrix in group])
            directions = orthogonalized(stack.bfloat16() if has_fast_bfloat16(device) else stack.float())
            for matrix, direction in zip(group, directions, strict=True):
                matrix.mul_(1 - matrices["lr"] * matrices["weight_decay"])
                matrix.sub_(direction, alpha=matrices["lr"] * ADAMW_RMS * max(shape) ** 0.5)
        # Loading a checkpoint replaces the groups and the state, so AdamW is handed them at each step.
        self.adamw.param_groups, self.adamw.state = [others], self.state
        self.adamw.step()

    def _nesterov(self, matrix: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
        state = self.state[matrix]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(gradient)
        return gradient.lerp(state["momentum_buffer"].lerp_(gradient, 1 - MOMENTUM), MOMENTUM)


def muon(model: PreTrainedModel, lr: float = 2e-3) -> torch.optim.Optimizer:
    """The optimizer for a small model: `Trainer(..., optimizers=(muon(model), None))`."""
    tables = {id(model.get_input_embeddings().weight), id(model.get_output_embeddings().weight)}
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices = [parameter for parameter in trained if parameter.ndim == 2 and id(parameter) not in tables]
    others = [parameter for parameter in trained if parameter.ndim != 2 or id(parameter) in tables]
    return MuonWithAdamW(matrices, others, lr)
