"""Stock small models, started so that they learn an algorithm in minutes."""

import math
from typing import Any

import torch
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    GPTNeoXConfig,
    GPTNeoXForCausalLM,
    PreTrainedTokenizerBase,
)


def small_neox(
    tokenizer: PreTrainedTokenizerBase, *, layers: int = 4, width: int = 128, heads: int = 4, context: int = 2048
) -> GPTNeoXForCausalLM:
    """A new `GPTNeoXForCausalLM` for the tokenizer, whose first layers already know how to look a few tokens back.

    Half of each head is rotary and half knows no positions, so a look-up by content works at any distance.
    """
    model = GPTNeoXForCausalLM(neox_config(tokenizer, layers, width, heads, context, rotary=0.5, hidden_act="relu"))
    body = model.gpt_neox
    frequencies = body.rotary_emb.inv_freq
    with torch.no_grad():
        body.embed_in.weight.normal_(std=0.2)
        for layer, aimed, gain in zip(body.layers, (heads, heads // 2), (5.0, 2.5), strict=False):
            # With these biases a head's score is the sum of cos(frequency x (distance - back)).
            query, key, _ = layer.attention.query_key_value.bias.view(heads, 3, -1)[:aimed].unbind(1)
            angles = torch.arange(1, aimed + 1)[:, None] * frequencies
            query[:, : 2 * len(frequencies)] = gain * torch.cat([angles.cos(), -angles.sin()], dim=1)
            key[:, : len(frequencies)] = gain
    return model


def neox_config(
    tokenizer: PreTrainedTokenizerBase, layers: int, width: int, heads: int, context: int, rotary: float, **more: Any
) -> GPTNeoXConfig:
    return GPTNeoXConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        max_position_embeddings=context,
        rope_parameters={"rope_type": "default", "rope_theta": 10_000.0, "partial_rotary_factor": rotary},
        use_parallel_residual=False,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        **more,
    )


def small_gpt2(
    tokenizer: PreTrainedTokenizerBase, *, layers: int = 4, width: int = 128, heads: int = 4, context: int = 2048
) -> GPT2LMHeadModel:
    """A new `GPT2LMHeadModel` for the tokenizer, whose first layers already know how to look a few tokens back."""
    config = GPT2Config(
        vocab_size=len(tokenizer),
        n_positions=context,
        n_embd=width,
        n_layer=layers,
        n_head=heads,
        activation_function="relu",
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        tie_word_embeddings=False,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # transformers cannot tell from this class's name, and warns
    _seed_positions(model)
    return model


@torch.no_grad()
def _seed_positions(model: GPT2LMHeadModel) -> None:
    """Puts frozen sinusoids in half the channels and tokens in the other half, and aims heads at nearby tokens."""
    config, body = model.config, model.transformer
    pairs = config.n_embd // 4
    frequencies = 0.9 * math.pi * 2000.0 ** -torch.linspace(0, 1, pairs)
    angles = torch.arange(config.n_positions)[:, None] * frequencies
    body.wpe.weight.zero_()[:, : 2 * pairs] = 0.3 * torch.cat([angles.cos(), angles.sin()], dim=1)
    body.wpe.weight.requires_grad_(False)
    body.wte.weight.normal_(std=0.2)[:, : 2 * pairs] = 0

    for head in range(config.n_head):
        _aim(body.h[0].attn, head, frequencies, back=head + 1, gain=2.0)
    for block in body.h[1:2]:
        for head in range(config.n_head // 2):
            _aim(block.attn, head, frequencies, back=head + 1, gain=1.0)


def _aim(attention: Any, head: int, frequencies: torch.Tensor, back: int, gain: float) -> None:
    """Makes a head's score the sum of cos(frequency x (distance - back)), which peaks `back` tokens behind."""
    pairs, size = len(frequencies), attention.head_dim
    query, key, _ = (
        part[:, head * size : (head + 1) * size] for part in attention.c_attn.weight.split(attention.embed_dim, dim=1)
    )
    query.zero_()
    key.zero_()
    for slot, pair in enumerate(torch.linspace(0, 0.8 * (pairs - 1), size // 2).round().long().tolist()):
        cos, sin = math.cos(frequencies[pair] * back), math.sin(frequencies[pair] * back)
        rows, columns = slice(pair, pair + pairs + 1, pairs), slice(2 * slot, 2 * slot + 2)
        key[rows, columns] = gain * torch.eye(2)
        query[rows, columns] = gain * torch.tensor([[cos, -sin], [sin, cos]])
