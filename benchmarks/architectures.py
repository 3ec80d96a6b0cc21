"""`python -m benchmarks.architectures [MODEL_TYPE ...]`: every causal LM of transformers, tiny, against an oracle.

The oracle is the stock model, with one forward pass for each reduced context. Each class runs with the package and
with only the code that a saved model carries. Exits with 1 if any is wrong or fails without naming its cause.
"""

import sys
import warnings
from collections import Counter
from contextlib import suppress
from unittest.mock import patch

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from pencil_hf import Engine
from pencil_hf.core.attach import attach
from pencil_hf.core.runner import SequentialRunner
from pencil_hf.hf.loading import attach_rule

CALL, SEP, RETURN, END = 11, 12, 13, 14
NESTED = [CALL, 23, 24, CALL, 25, SEP, 26, RETURN, 27, 23, 24, 28, SEP, CALL, 29, 30, RETURN, 23, 24, SEP, 31, RETURN]
OPEN_PROMPT = [*range(20, 52), CALL, 33, SEP, 34, RETURN, 35, CALL, 36]
ROWS = [  # a prompt's length, and the whole row
    (3, [20, 21, 22, *NESTED, 32, END]),
    (len(OPEN_PROMPT), [*OPEN_PROMPT, SEP, 21, RETURN, CALL, 37, 38, SEP, RETURN, 22, 23, END]),
    (1, [39, 40, END]),
]
TOLERANCE = 2e-3  # relative, in float32
MOST_PARAMETERS = 30_000_000
SIZES = {
    64: "hidden_size d_model n_embd embed_dim emb_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "attention_hidden_size vocab_size vocab_size_per_layer_input input_embedding_size output_embedding_size",
    48: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner dff d_inner ffn_hidden_size dim_ff "
    "intermediate_size_mlp moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "expert_ffn_hidden_size dense_intermediate_size feed_forward_size",
    16: "head_dim d_head dim_head v_head_dim kv_lora_rank q_lora_rank global_head_dim kv_channels mamba_d_head "
    "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input mamba_d_state state_size ssm_state_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads mamba_chunk_size chunk_size "
    "attention_chunk_size",
    6: "sliding_window window_size attention_window_size",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts linear_num_value_heads num_hidden_layers n_layer "
    "n_layers num_layers decoder_layers encoder_layers",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k linear_num_key_heads",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace pad_token_id bos_token_id",
    0: "num_kv_shared_layers",
    END: "eos_token_id",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
SMALL |= {"initializer_range": 0.1, "init_std": 0.1, "is_decoder": True, "is_encoder_decoder": False}
# Other ways to shrink a config, for the classes that the first does not suit.
VARIANTS = [
    {},
    {"num_key_value_heads": 4, "head_dim": 8},
    {"num_key_value_heads": 4},
    {"num_heads": 8, "mamba_d_ssm": 128, "mamba_head_dim": 16, "attn_layer_period": 2, "attn_layer_offset": 1},
    {"causal": True, "head_dim": 64, "num_key_value_heads": 4, "vocab_size": 128},
    {
        "unset": ["num_key_value_heads", "head_dim", "n_routed_experts", "n_shared_experts", "num_experts_per_tok"],
        "n_shared_experts": 1,
    },
    {"unset": ["num_key_value_heads", "num_experts_per_tok"], "head_dim": 8, "num_key_value_heads": 4},
]


# By default these have layers of one kind only, or are not ready to generate.
OVERRIDES = {
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "zaya": {"num_experts_per_tok": 1},
    "zamba": {"num_hidden_layers": 6, "layers_block_type": ["linear_attention", "linear_attention", "hybrid"] * 2},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "kimi_linear": {"num_experts_per_token": 2, "linear_head_dim": 16, "linear_num_heads": 4},
    "xlm": {"causal": True},
    "xmod": {"default_language": "en_XX"},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
}


def shrunk(fields, variant):
    """The fields of a config that a tiny one sets. Lists with an entry for each layer keep their first kinds."""
    layers = next((fields[name] for name in ("num_hidden_layers", "n_layer", "num_layers") if name in fields), None)
    small = {}
    for name, value in fields.items():
        if name.endswith("_config") and isinstance(value, dict):
            small[name] = {"model_type": value["model_type"]} if value.get("model_type") else {}
            small[name] |= shrunk(value, variant)
        elif isinstance(value, list) and len(value) == layers and layers > 4:
            others = [each for each in value[3:] if each not in value[:3]]
            small[name] = [*value[:3], (others or value[3:])[0]]
        elif name in SMALL | variant and (
            isinstance(value, int | float) or (value is None and name in variant.get("unset", ["num_key_value_heads"]))
        ):
            small[name] = (SMALL | variant)[name]
    return small


def tiny_model(model_type):
    """`None` if no variant builds small and runs as a stock model."""
    for variant in VARIANTS:
        with suppress(Exception):
            fields = shrunk(transformers.AutoConfig.for_model(model_type).to_dict(), variant)
            config = transformers.AutoConfig.for_model(model_type, **fields | OVERRIDES.get(model_type, {}))
            with torch.device("meta"):
                if transformers.AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = transformers.AutoModelForCausalLM.from_config(config).float().eval()
            for parameter in model.parameters():
                parameter.data += 0.05 * torch.randn_like(parameter)  # Zeros and ones would hide their misuse.
            ids = torch.tensor([ROWS[0][1]] * 2)
            if model(input_ids=ids, attention_mask=(ids != END).long(), use_cache=False).logits.isfinite().all():
                return model
    return None


def reduced(tokens):
    context = []
    for token in tokens:
        if token == RETURN:
            sep = max(index for index, each in enumerate(context) if each == SEP)
            del context[max(index for index in range(sep) if context[index] == CALL) : sep + 1]
        else:
            context.append(token)
    return context


def logits_after(model, context):
    return model(input_ids=torch.tensor([context]), use_cache=False).logits[0, -1]


def gradient(model, logits):
    targets = torch.tensor([token for prompt, row in ROWS for token in row[prompt:]])
    loss = torch.nn.functional.cross_entropy(logits, targets)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, parameters, materialize_grads=True)])


def generated_logits(model):
    """Forces each row's tokens."""
    scripts = {row[prompt - 1]: row[prompt:] for prompt, row in ROWS}
    ids, mask = left_padded([row[:prompt] for prompt, row in ROWS])
    output = model.generate(
        ids,
        attention_mask=mask,
        logits_processor=[Force(scripts)],
        output_logits=True,
        return_dict_in_generate=True,
        eos_token_id=END,
        forced_eos_token_id=None,
        encoder_no_repeat_ngram_size=0,
        begin_suppress_tokens=None,
    )
    logits = torch.stack(output.logits, 1)
    return torch.cat([logits[index, :count] for index, count in enumerate(output.generated_tokens)])


class Force:
    """Each row gets a copy, which finds its script by the prompt's last token."""

    def __init__(self, scripts):
        self.scripts, self.tokens = scripts, None

    def __call__(self, ids, scores):
        self.tokens = self.tokens or iter(self.scripts[int(ids[0, -1])])
        return torch.full_like(scores, -torch.inf).index_fill_(1, torch.tensor([next(self.tokens)]), 0)


def left_padded(rows):
    rows = list(map(torch.tensor, rows))
    return [torch.nn.utils.rnn.pad_sequence(each, True, 0, "left") for each in (rows, [*map(torch.ones_like, rows)])]


def runner_name(runner):
    if isinstance(runner, SequentialRunner):
        return "sequential" if runner.cache_name else "uncached"
    if getattr(runner, "workspace", None):
        return "compiled"
    return "packed" if getattr(runner, "is_packed", None) else "padded"


def trained_logits(model):
    ids, mask = left_padded([row for _, row in ROWS])
    logits = model(input_ids=ids, attention_mask=mask).logits
    return torch.cat([logits[index, prompt - len(row) - 1 : -1] for index, (prompt, row) in enumerate(ROWS)])


def check(model_type):
    """The verdict and its details."""
    if (stock := tiny_model(model_type)) is None:
        return "does not build", ""
    model = tiny_model(model_type)
    model.config.pencil = {"call_token_id": CALL, "sep_token_id": SEP, "return_token_id": RETURN}
    try:
        expected = torch.stack(
            [logits_after(stock, reduced(row[:n])) for start, row in ROWS for n in range(start, len(row))]
        )
        expected_gradient = gradient(stock, expected)
    except Exception:
        return "does not build", ""

    def errors():
        generated, trained = generated_logits(model), trained_logits(model)
        pairs = (generated, expected), (trained, expected), (gradient(model, trained), expected_gradient)
        return [float((ours - theirs).detach().norm() / theirs.detach().norm()) for ours, theirs in pairs]

    try:
        attach_rule(model)
        with patch.object(Engine, "step", autospec=True, side_effect=Engine.step) as step:
            ours = errors()
        attach(model)
        routes = {runner_name(step.call_args.args[0].runner): ours, "saved": errors()}
    except NotImplementedError as error:
        return "refused", str(error)
    except Exception as error:
        return "FAILED", repr(error)[:200]
    details = "; ".join(f"{name} {' '.join(f'{each:.0e}' for each in found)}" for name, found in routes.items())
    is_equal = all(each < TOLERANCE for found in routes.values() for each in found)
    return "equal" if is_equal else "WRONG", f"errors in generation, logits and gradient: {details}"


def main(model_types):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    verdicts = Counter()
    for model_type in model_types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        verdict, details = check(model_type)
        verdicts[verdict] += 1
        print(f"{model_type:28} {verdict:15} {details}", flush=True)
    print(
        f"transformers {transformers.__version__}: " + ", ".join(f"{count} {name}" for name, count in verdicts.items())
    )
    return 1 if verdicts["WRONG"] or verdicts["FAILED"] else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
