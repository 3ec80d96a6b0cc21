"""A reward for short contexts."""

from collections.abc import Callable
from dataclasses import dataclass
from inspect import iscoroutinefunction
from typing import Any


@dataclass
class ShortContextReward:
    """Takes from a positive reward in proportion to the peak context, for `PencilGRPOTrainer`.

    A rollout gets `reward * (1 - weight * min(peak_context / max_context, 1))`. One that earns nothing gains nothing
    by being short, so the model is not taught to give up early. The plain reward is logged as `rewards/unscaled`.

    Args:
        reward: A reward function, such as 1 for a right answer and 0 for a wrong one.
        max_context: The peak at which the whole of `weight` is taken. Choose one that few rollouts pass.
        weight: The largest share that is taken, at least 0 and below 1.
    """

    reward: Callable[..., list[float | None]]
    max_context: int
    weight: float = 0.5

    def __post_init__(self) -> None:
        if not callable(self.reward) or iscoroutinefunction(self.reward):
            raise TypeError(f"reward must be a reward function that is not async, not {self.reward!r}.")
        if self.max_context < 1:
            raise ValueError(f"max_context must be at least 1, not {self.max_context}.")
        if not 0 <= self.weight < 1:
            raise ValueError(f"weight must be at least 0 and below 1, not {self.weight}.")

    def __call__(self, **kwargs: Any) -> list[float | None]:
        rewards = []
        for reward, peak in zip(self.reward(**kwargs), kwargs["peak_context"], strict=True):
            if reward is not None and "log_metric" in kwargs:
                kwargs["log_metric"]("rewards/unscaled", float(reward))
            share = self.weight * min(peak / self.max_context, 1)
            rewards.append(reward * (1 - share) if reward is not None and reward > 0 else reward)
        return rewards
