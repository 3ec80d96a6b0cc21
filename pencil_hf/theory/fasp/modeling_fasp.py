"""The transformer that FASP compiles to. It knows no program, and is saved beside the weights, so it stands alone."""

from dataclasses import fields
from typing import Any

import torch
from torch import nn
from transformers import Cache, DynamicCache, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

# Finite, so that forbidding the best token leaves a distribution; low enough that no temperature in use samples it.
REJECTED = -1e9
CACHE_FIELD = "cache" if "cache" in {field.name for field in fields(CausalLMOutputWithPast)} else "past_key_values"


class FaspConfig(PreTrainedConfig):
    """The shape of a compiled program.

    Args:
        dimensions (`list[str]`):
            The name of each residual dimension.
        sublayers (`list[dict]`):
            In order: `{"heads", "key_size", "value_size"}` for attention, and `{"neurons"}` for a feed-forward layer.
        max_position_embeddings (`int`):
            The longest context at which float64 makes the same choices as exact arithmetic.
    """

    model_type = "fasp"

    def __init__(
        self,
        vocab_size: int = 1,
        dimensions: list[str] | None = None,
        sublayers: list[dict[str, int]] | None = None,
        max_position_embeddings: int = 1,
        **kwargs: Any,
    ) -> None:
        self.vocab_size = vocab_size
        self.dimensions = dimensions or []
        self.sublayers = sublayers or []
        self.max_position_embeddings = max_position_embeddings
        self.hidden_size = len(self.dimensions)
        # Caches read this, and only attention has anything to cache.
        self.num_hidden_layers = sum("heads" in sublayer for sublayer in self.sublayers)
        super().__init__(**kwargs)


class AverageHardAttention(nn.Module):
    """Each head gives the mean of the values whose score is highest, counting scores within `tolerance` as tied."""

    tolerance: torch.Tensor

    def __init__(self, width: int, layer_idx: int, heads: int, key_size: int, value_size: int) -> None:
        super().__init__()
        self.layer_idx, self.heads, self.sizes = layer_idx, heads, [key_size, key_size, value_size]
        self.qkv_proj = nn.Linear(width, heads * sum(self.sizes))
        self.out_proj = nn.Linear(heads * value_size, width, bias=False)
        self.register_buffer("tolerance", torch.zeros(heads, 1, 1))

    def forward(self, hidden: torch.Tensor, mask: torch.Tensor, cache: Cache | None) -> torch.Tensor:
        batch, length, _ = hidden.shape
        projected = self.qkv_proj(hidden).view(batch, length, self.heads, -1).transpose(1, 2)
        queries, keys, values = projected.split_with_sizes(self.sizes, dim=-1)  # [batch, heads, length, size]
        if cache is not None:
            keys, values = cache.update(keys, values, self.layer_idx)
        scores = (queries @ keys.mT).add_(mask)  # [batch, heads, length, context]
        best = scores.ge_(scores.amax(-1, keepdim=True).sub_(self.tolerance))
        # Dividing last keeps sums of integers exact.
        means = (best @ values).div_(best.sum(-1, keepdim=True))
        return self.out_proj(means.transpose(1, 2).flatten(2))


class GatedRelu(nn.Module):
    """The feed-forward layer `down(up(x) * relu(gate(x)))`."""

    def __init__(self, width: int, neurons: int) -> None:
        super().__init__()
        self.up_gate_proj = nn.Linear(width, 2 * neurons)
        self.down_proj = nn.Linear(neurons, width, bias=False)

    def forward(self, hidden: torch.Tensor, *_: Any) -> torch.Tensor:
        up, gate = self.up_gate_proj(hidden).chunk(2, dim=-1)
        return self.down_proj(up * gate.relu())


class FaspForCausalLM(PreTrainedModel, GenerationMixin):
    """A causal, residual transformer without normalisation, in float64. Position n is embedded as n times a vector.

    Its output is as hard as its attention: the logit is 0 for the first of the highest-scoring tokens, and
    `REJECTED` for the others. So sampling gives the same tokens as greedy search.
    """

    config_class = FaspConfig
    tolerance: torch.Tensor

    def __init__(self, config: FaspConfig) -> None:
        super().__init__(config)
        width = config.hidden_size
        self.embed_tokens = nn.Embedding(config.vocab_size, width)
        self.embed_position = nn.Linear(1, width, bias=False)
        indices = iter(range(config.num_hidden_layers))
        self.sublayers = nn.ModuleList(
            AverageHardAttention(width, next(indices), **sizes) if "heads" in sizes else GatedRelu(width, **sizes)
            for sizes in config.sublayers
        )
        self.lm_head = nn.Linear(width, config.vocab_size)
        self.register_buffer("tolerance", torch.zeros(()))
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Weights come from the compiler or from a file."""

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("A compiled model's vocabulary is its program's. Add the tokens to the program.")

    @torch.no_grad()
    def forward(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        cache: Cache | None = None,
        past_key_values: Cache | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        logits_to_keep: int = 0,
        return_dict: bool | None = None,
    ) -> CausalLMOutputWithPast:
        """`attention_mask` is a 2D padding mask or a 4D additive one. `past_key_values` is another name for `cache`."""
        cache = past_key_values if cache is None else cache
        if cache is None and use_cache:
            cache = DynamicCache()
        hidden = self.embed_tokens(input_ids)
        if attention_mask is None or attention_mask.ndim == 2 or position_ids is None:
            attention_mask, position_ids = _mask_and_positions(input_ids, attention_mask, position_ids, cache)
        lengths = position_ids.add(1).to(hidden.dtype)
        self._refuse_inexact(lengths, attention_mask)

        hidden = hidden + self.embed_position(lengths[..., None])
        history = [hidden]
        for sublayer in self.sublayers:
            hidden = hidden + sublayer(hidden, attention_mask, cache)
            if output_hidden_states:
                history.append(hidden)

        scores = self.lm_head(hidden[:, -logits_to_keep:])
        choice = scores.ge_(scores.amax(-1, keepdim=True).sub_(self.tolerance)).argmax(-1, keepdim=True)
        return CausalLMOutputWithPast(
            logits=scores.fill_(REJECTED).scatter_(-1, choice, 0.0),
            hidden_states=tuple(history) if output_hidden_states else None,
            **{CACHE_FIELD: cache},
        )

    def residual_stream(self, input_ids: torch.Tensor) -> dict[str, torch.Tensor]:
        """Each residual dimension after the last layer, by name, in the shape of `input_ids`."""
        hidden = self(input_ids, output_hidden_states=True).hidden_states[-1]
        return dict(zip(self.config.dimensions, hidden.unbind(-1), strict=True))

    def _refuse_inexact(self, lengths: torch.Tensor, mask: torch.Tensor) -> None:
        if lengths.dtype != torch.float64:
            raise ValueError(f"A compiled model is exact only in float64, not {lengths.dtype}. Load it as float64.")
        if not mask.is_floating_point():
            raise ValueError("A 4D attention mask must be additive: 0 where a token is seen, and very low elsewhere.")
        longest, limit = int(lengths.max()), self.config.max_position_embeddings
        if longest > limit:
            raise ValueError(f"This model is exact on up to {limit} tokens of context, and got {longest}.")


def _mask_and_positions(
    input_ids: torch.Tensor, mask: torch.Tensor | None, position_ids: torch.Tensor | None, cache: Cache | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """An additive causal mask, and positions that do not count padding."""
    batch, length = input_ids.shape
    if mask is None:
        mask = input_ids.new_ones(batch, length + (0 if cache is None else cache.get_seq_length()))
    if mask.ndim == 2:
        places = torch.arange(mask.shape[1], device=mask.device)
        unseen = (places > places[-length:, None]) | (mask[:, None, None, :] == 0)
        mask = torch.zeros_like(unseen, dtype=torch.float64).masked_fill_(unseen, torch.finfo(torch.float64).min)
    return mask, (mask[:, 0] == 0).sum(-1) - 1 if position_ids is None else position_ids


# From here on `save_pretrained` copies this file, and the Auto classes find it with `trust_remote_code=True`.
FaspConfig.register_for_auto_class()
FaspForCausalLM.register_for_auto_class("AutoModelForCausalLM")
