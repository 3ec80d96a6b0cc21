"""Writes a GPT-2, a GPT-NeoX or a Llama as the GGUF file in which llama.cpp computes the same function.

llama.cpp's own converter knows neither a word-level vocabulary nor ReLU in those, as `pencil train` makes them.
"""

from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from ..extras import needs_extra
lazy from .model import load

with needs_extra("serve"):
    import gguf

WEIGHT_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
# llama.cpp always applies GELU in both, and gelu(c x) / c is within 0.17 / c of relu(x). Powers of two change no
# weight's digits. With f16 weights the activations are f16 too, and c x has to stay below 65,504.
RELU_GAINS = {"f32": 2.0**20, "bf16": 2.0**20, "f16": 2.0**8}
REQUIRED: dict[str, dict[str, tuple[Any, ...]]] = {
    "gpt2": {
        "activation_function": ("relu", "gelu_new"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
    },
    "gpt_neox": {
        "hidden_act": ("relu", "gelu", "gelu_new", "gelu_fast"),
        "rope_type": ("default",),
        "attention_bias": (True,),
        "tie_word_embeddings": (False,),
    },
    "llama": {"hidden_act": ("silu",), "rope_type": ("default",), "attention_bias": (False,), "mlp_bias": (False,)},
}


def write_gguf(model: Any, path: Path, weight_type: str, tokenizer: Any = None) -> None:
    """llama-server needs the `tokenizer`'s vocabulary. It can then take token ids and spell them, but not read text."""
    config = model.config
    _check(config)
    writer = gguf.GGUFWriter(path, config.model_type.replace("_", ""))
    writer.add_tokenizer_model("none" if tokenizer is None else "llama")
    if tokenizer is not None:
        _add_vocabulary(writer, tokenizer, config.vocab_size)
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
    elif config.model_type == "gpt_neox":
        architecture, rope = gguf.MODEL_ARCH.GPTNEOX, config.rope_parameters
        heads = config.num_attention_heads
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_layer_norm_eps(config.layer_norm_eps)
        writer.add_parallel_residual(config.use_parallel_residual)
        writer.add_rope_dimension_count(int(config.hidden_size // heads * rope.get("partial_rotary_factor", 1)))
        writer.add_rope_freq_base(rope["rope_theta"])
        gain = RELU_GAINS[weight_type] if config.hidden_act == "relu" else 1.0
        weights = {name: _from_neox(name, weight, gain, heads) for name, weight in weights.items()}
    else:
        architecture = gguf.MODEL_ARCH.LLAMA
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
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


def _check(config: Any) -> None:
    if config.model_type not in REQUIRED:
        raise NotImplementedError(
            f"only a GPT-2, a GPT-NeoX or a Llama can be written, not a {config.model_type} model"
        )
    settings = {**config.to_dict(), **(getattr(config, "rope_parameters", None) or {})}
    for name, values in REQUIRED[config.model_type].items():
        if settings[name] not in values:
            raise NotImplementedError(f"a model with {name}={settings[name]!r} cannot be written")


def _add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Any, size: int) -> None:
    pieces: dict[str, int] = {}
    added = tokenizer.added_tokens_decoder
    for token in range(size):
        text = tokenizer.decode([token], clean_up_tokenization_spaces=False) if token < len(tokenizer) else ""
        piece = text.replace(" ", "▁") if text and "\ufffd" not in text else f"<{token}>"
        while piece in pieces:  # as for a word with and without the space that decoding drops
            piece = "▁" + piece
        pieces[piece] = gguf.TokenType.CONTROL if token in added else gguf.TokenType.NORMAL
    writer.add_token_list(list(pieces))
    writer.add_token_types(list(pieces.values()))
    writer.add_token_scores([0.0] * size)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_add_space_prefix(False)


def _from_gpt2(name: str, weight: torch.Tensor, gain: float) -> torch.Tensor:
    if ".c_" in name and weight.ndim == 2:
        weight = weight.T
    if "mlp.c_fc" in name:
        return weight * gain
    return weight / gain if name.endswith("mlp.c_proj.weight") else weight


def _from_neox(name: str, weight: torch.Tensor, gain: float, heads: int) -> torch.Tensor:
    """llama.cpp wants all queries, then keys, then values, where transformers goes head by head."""
    if "query_key_value" in name:
        return weight.unflatten(0, (heads, 3, -1)).transpose(0, 1).reshape(weight.shape)
    if "dense_h_to_4h" in name:
        return weight * gain
    return weight / gain if name.endswith("dense_4h_to_h.weight") else weight


def _from_llama(name: str, weight: torch.Tensor, head_size: int) -> torch.Tensor:
    """llama.cpp rotates neighbouring channels, where transformers pairs the two halves of a head."""
    if "q_proj" in name or "k_proj" in name:
        return weight.unflatten(0, (-1, 2, head_size // 2)).transpose(1, 2).reshape(weight.shape)
    return weight


def main(
    model: Annotated[str, typer.Argument(help="A GPT-2, GPT-NeoX or Llama: a folder, a Hub name, sat, qbf or puzzle.")],
    output: Annotated[Path, typer.Argument(help="A new .gguf file.")],
) -> None:
    """Write a model in float32 for llama-server, to run behind `pencil serve --engine`."""

    try:
        if output.exists():
            raise ValueError(f"{output} already exists")
        loaded, tokenizer = load(model)
        write_gguf(loaded, output, "f32", tokenizer)
    except (ValueError, OSError, NotImplementedError) as error:
        raise SystemExit(f"error: {error}") from None


if __name__ == "__main__":
    typer.run(main)
