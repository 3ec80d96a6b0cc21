"""Every cell of the table."""

from fnmatch import fnmatchcase
from typing import Any

import torch

from .exactness import GenerationCheck, TrainingCheck
from .generation import LLM, TRAINED, AblationCell, GenerationCell, MissCell
from .training import RouteCell, ScalingCell, TrainingCell


def _generation(shape: str, task: str, size: int, at_once: int, problems: int, **rest: Any) -> GenerationCell:
    return GenerationCell(f"generate/{shape}/{task}{size}/{at_once}", shape, task, size, at_once, problems, **rest)


CELLS: list[Any] = [
    GenerationCheck("exact/generation"),
    # transformers computes the loss in float32, whatever the model's dtype.
    TrainingCheck("exact/training/float64", torch.float64, tolerance=1e-6),
    TrainingCheck("exact/training/float32", torch.float32, tolerance=1e-4),
    _generation(TRAINED, "sat", 5, at_once=1, problems=8),
    GenerationCell("generate/bundled/sat5/warm", TRAINED, "sat", 5, at_once=1, problems=32, warm=32),
    _generation(TRAINED, "sat", 5, at_once=64, problems=64),
    _generation(TRAINED, "sat", 10, at_once=1, problems=8),
    _generation(TRAINED, "sat", 10, at_once=64, problems=64),
    GenerationCell("generate/SmolLM2/long/1", LLM, "", 0, at_once=1, problems=1),
    GenerationCell("generate/SmolLM2/long/16", LLM, "", 0, at_once=16, problems=16),
    GenerationCell("generate/SmolLM2/short/1", LLM, "", 0, at_once=1, problems=4, stretch=70),
    _generation("10.6M", "sat", 4, at_once=1, problems=6),
    _generation("10.6M", "sat", 4, at_once=64, problems=64),
    _generation("10.6M", "sat", 10, at_once=1, problems=2),
    _generation("10.6M", "sat", 10, at_once=64, problems=64, stretch=256),
    _generation("10.6M", "qbf", 10, at_once=1, problems=4, stretch=1024),
    _generation("10.6M", "qbf", 10, at_once=64, problems=64, stretch=384),
    _generation("135M", "qbf", 3, at_once=1, problems=1),
    _generation("135M", "qbf", 3, at_once=64, problems=64, stretch=48),
    _generation("135M", "qbf", 10, at_once=1, problems=2, stretch=160),
    _generation("135M", "qbf", 10, at_once=64, problems=64, stretch=48),
    MissCell("miss/bundled/1", TRAINED, at_once=1, tokens=256),
    MissCell("miss/bundled/64", TRAINED, at_once=64, tokens=96),
    MissCell("miss/10.6M/1", "10.6M", at_once=1, tokens=128),
    MissCell("miss/10.6M/64", "10.6M", at_once=64, tokens=32),
    MissCell("miss/10.6M-OPT/1", "10.6M-OPT", at_once=1, tokens=128),
    MissCell("miss/10.6M-OPT/64", "10.6M-OPT", at_once=64, tokens=32),
    MissCell("miss/135M/1", "135M", at_once=1, tokens=48, rounds=2),
    MissCell("miss/135M/64", "135M", at_once=64, tokens=8, rounds=1),
    *(
        TrainingCell(f"train/{shape}/{task}{size}", shape, task, size, steps)
        for shape, steps in (("0.8M", 6), ("10.6M", 3))
        for task, size in (("sat", 10), ("qbf", 10), ("puzzle", 5))
    ),
    RouteCell("train/bundled/padded", reductions=True),
    RouteCell("train/bundled/plain", reductions=False),
    ScalingCell("train/0.8M/scaling", "0.8M", tokens=8192),
    AblationCell("ablation/bundled/1", _generation(TRAINED, "sat", 10, at_once=1, problems=2)),
    AblationCell("ablation/bundled/32", _generation(TRAINED, "sat", 10, at_once=32, problems=32, stretch=1024)),
]


def select(patterns: list[str]) -> list[Any]:
    """The cells whose names start with any of the shell-style patterns, as whole parts; with none, all cells."""

    def matches(name: str, pattern: str) -> bool:
        return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}/*")

    for pattern in patterns:
        if not any(matches(cell.name, pattern) for cell in CELLS):
            raise ValueError(f"no cell matches {pattern!r}; --list shows them all")
    return [cell for cell in CELLS if not patterns or any(matches(cell.name, pattern) for pattern in patterns)]
