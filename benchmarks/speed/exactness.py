"""Checks, on the device that is timed, that the fast paths compute what the plain ones do."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from pencil_hf import PencilCollator
from pencil_hf.tasks.setting import Setting

from .loops import uncached_loop, write_with_pencil
from .report import Result
from .training import on_device, pad_rows, reduced_sequences, windows
from .workloads import Bench, Job, describe, solved_problems


@dataclass(frozen=True)
class GenerationCheck:
    """In float64 the trained model writes the same tokens with `pencil=True` as in the uncached loop."""

    name: str
    size: int = 3
    problems: int = 3
    budget: int = 400

    def run(self, bench: Bench) -> Result:
        model, setting = bench.trained_model()
        model.double()
        job = Job(model.config, *solved_problems(setting, self.size, self.problems), self.problems, forced=False)
        job = replace(job, traces=write_with_pencil(model, job, self.budget))
        rows = job.rows()
        for row in rows:
            uncached_loop(model, job, row)
        same, count = job.same([row.trace for row in rows])
        reductions = sum(row.reductions for row in rows)
        return Result(
            self.name,
            f"{describe(setting, self.size)}, float64",
            job.tokens,
            notes=[f"{same} of {count} traces equal the uncached loop's, over {reductions} reductions"],
            passed=same == count and reductions > 0,
        )


@dataclass(frozen=True)
class TrainingCheck:
    """The collator's loss and gradient are those of the paper's rows. In float32 a GPU uses FlexAttention."""

    name: str
    dtype: torch.dtype
    tolerance: float
    shape: str = "0.8M"

    def run(self, bench: Bench) -> Result:
        setting = Setting("qbf", "paper")
        model = bench.random_model(self.shape, setting, self.dtype)
        with torch.no_grad():
            for weight in model.parameters():
                weight *= 4 if weight.ndim == 2 else 1  # so that what a token sees matters
        job = Job(model.config, *solved_problems(setting, 3, 2))
        expected = _loss_and_gradient(model, pad_rows(reduced_sequences(job)))
        found = _loss_and_gradient(model, PencilCollator(setting.new_tokenizer(), model)(windows(job)))
        loss, gradient = (float((a - b).norm() / b.norm()) for a, b in zip(found, expected, strict=True))
        return Result(
            self.name,
            describe(setting, 3),
            job.tokens,
            figures={"loss_error": loss, "gradient_error": gradient},
            notes=[f"relative error {loss:.0e} in the loss and {gradient:.0e} in the gradient"],
            passed=loss < self.tolerance and gradient < self.tolerance,
        )


def _loss_and_gradient(model: Any, batch: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    loss = model(**on_device(batch, model), use_cache=False).loss
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    return loss.detach(), torch.cat([each.flatten() for each in gradients])
