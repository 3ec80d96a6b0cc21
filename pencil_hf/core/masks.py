"""Which keys a token sees."""

import torch


def causal_mask(queries: torch.Tensor, keys: torch.Tensor, window: int | None, dtype: torch.dtype) -> torch.Tensor:
    """The additive mask `[*queries.shape, len(keys)]` for tokens at those positions, within a sliding `window`."""
    distances = queries[..., None] - keys
    hidden = distances < 0 if window is None else (distances < 0) | (distances >= window)
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)
