"""Tiny random models of each supported family."""

import torch
import transformers as hf

from pencil_hf.core.rule import Markers

VOCABULARY = 16
END = 0
MARKERS = Markers(call=1, sep=2, ret=3)

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {**SIZES, "num_key_value_heads": 2}
FAMILIES = {
    "gpt2": (hf.GPT2Config, {"n_embd": 32, "n_layer": 2, "n_head": 4}),
    "gpt_neox": (hf.GPTNeoXConfig, SIZES),
    "llama": (hf.LlamaConfig, GROUPED),
    "qwen2": (hf.Qwen2Config, GROUPED),
    "mistral": (hf.MistralConfig, {**GROUPED, "sliding_window": 5}),
    "gemma3": (
        hf.Gemma3TextConfig,
        {**GROUPED, "head_dim": 8, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    ),
}


def tiny_model(family, *, seed=0, attention="sdpa", dtype=torch.float64, context=256, **overrides):
    """A stock model in evaluation mode, with weights large enough that context matters."""
    config_class, sizes = FAMILIES[family]
    settings = {"vocab_size": VOCABULARY, "bos_token_id": END, "eos_token_id": END, "pad_token_id": None}
    config = config_class(**{**sizes, **settings, "initializer_range": 0.3, **overrides})
    config.max_position_embeddings = context
    config.pencil = MARKERS.to_config()
    torch.manual_seed(seed)
    return hf.AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(dtype).eval()
