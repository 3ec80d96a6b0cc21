"""Writes a GPT-2 or a Llama as the GGUF file in which llama.cpp computes the same function."""

from pathlib import Path
from typing import Any

import gguf
import torch

WEIGHT_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# llama.cpp's GPT-2 always applies GELU, and gelu(c x) / c is within 0.17 / c of relu(x). Powers of two change no
# weight's digits. With f16 weights the activations are f16 too, and c x has to stay below 65,504.
RELU_GAINS = {"f32": 2.0**20, "bf16": 2.0**20, "f16": 2.0**8}


def write_gguf(model: Any, path: Path, weight_type: str) -> None:
    config = model.config
    writer = gguf.GGUFWriter(path, config.model_type)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    weights = {name: weight.detach().float().cpu() for name, weight in model.named_parameters()}
    if config.model_type == "gpt2":
        architecture = gguf.MODEL_ARCH.GPT2
        writer.add_feed_forward_length(config.n_inner or 4 * config.n_embd)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        gain = {"relu": RELU_GAINS[weight_type], "gelu_new": 1.0}[config.activation_function]
        weights = {name: _from_gpt2(name, weight, gain) for name, weight in weights.items()}
    else:
        architecture = gguf.MODEL_ARCH.LLAMA
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
        weights = {name: _from_llama(name, weight, config.head_dim) for name, weight in weights.items()}

    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, weight in weights.items():
        # As in llama.cpp's own converter, vectors and the position table stay in float32.
        kind = weight_type if weight.ndim == 2 and "wpe" not in name else "f32"
        writer.add_tensor(
            str(names.get_name(name, try_suffixes=(".weight", ".bias"))),
            weight.to(WEIGHT_TYPES[kind]).contiguous().view(torch.uint8).numpy(),
            raw_dtype=gguf.GGMLQuantizationType[kind.upper()],
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _from_gpt2(name: str, weight: torch.Tensor, gain: float) -> torch.Tensor:
    if ".c_" in name and weight.ndim == 2:
        weight = weight.T
    if "mlp.c_fc" in name:
        return weight * gain
    return weight / gain if name.endswith("mlp.c_proj.weight") else weight


def _from_llama(name: str, weight: torch.Tensor, head_size: int) -> torch.Tensor:
    """llama.cpp rotates neighbouring channels, where transformers pairs the two halves of a head."""
    if "q_proj" in name or "k_proj" in name:
        return weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).reshape(weight.shape)
    return weight
