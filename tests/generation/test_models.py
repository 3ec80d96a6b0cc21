"""Ways to hold a model: attached or inherited, copied, adapted, in training, or of a kind that is refused."""

import copy
import pickle

import peft
import pytest
import torch
import transformers as hf
from generation.naive import CALL, RETURN, SEP, assert_logits_are_fresh, naive_trace, pencil_model, run
from tiny import END, tiny_model

from pencil_hf import PencilCache, PencilGenerationMixin
from pencil_hf.core.mixin import attach_generate, generate
from pencil_hf.core.support import check_architecture
from pencil_hf.training.attention import use_packed_attention

SCRIPTS = {(4,): [CALL, 6, 7, SEP, 8, RETURN] * 6 + [END], (5, 6, CALL): [SEP, 9, 9, RETURN, END]}


class PencilGPT2(PencilGenerationMixin, hf.GPT2LMHeadModel):
    pass


def test_the_mixin_and_the_function_are_the_same_generate():
    stock, prompt = tiny_model("gpt2"), torch.tensor([[4, CALL, 5, SEP]])
    mixed = PencilGPT2(stock.config).double().eval()
    mixed.load_state_dict(stock.state_dict())
    assert torch.equal(mixed.generate(prompt, max_new_tokens=5), stock.generate(prompt, max_new_tokens=5))
    assert_logits_are_fresh(mixed, SCRIPTS, 1e-9)
    settings = {"pencil": True, "max_new_tokens": 5, "return_dict_in_generate": True, "output_trace": True}
    assert generate(stock, prompt, **settings).traces == [naive_trace(stock, prompt[0].tolist(), 5)]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_generates_with_its_own_weights(duplicate):
    model = pencil_model()
    attach_generate(model)
    other = duplicate(model)
    other.load_state_dict(tiny_model("gpt2", seed=1).state_dict())
    assert_logits_are_fresh(other, SCRIPTS, 1e-9)


def test_changed_weights_take_effect_in_the_next_call():
    model = pencil_model(dtype=torch.float32, n_head=2)
    for _ in range(2):
        assert_logits_are_fresh(model, SCRIPTS, 1e-3)
        model.transformer.h[0].mlp.c_fc.weight.data.neg_()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_model_in_training_is_exact_and_left_as_it_was(family, layout):
    model = pencil_model(family, use_cache=False, attention_dropout=0.5)
    reference = copy.deepcopy(model)
    use_packed_attention(model)
    model.gradient_checkpointing_enable()
    model.train()
    model.get_input_embeddings().eval()
    modes = [module.training for module in model.modules()]
    assert_logits_are_fresh(model, SCRIPTS, 1e-9, reference)
    assert [module.training for module in model.modules()] == modes
    assert (model.config._attn_implementation, model.config.use_cache) == ("pencil_over_sdpa", False)
    model(torch.tensor([[4, 5]]), labels=torch.tensor([[4, 5]])).loss.backward()


def test_hooks_see_every_pass(passes):
    model, calls = pencil_model(dtype=torch.float32, n_head=2), []
    model.lm_head.register_forward_hook(lambda *args: calls.append(1))
    run(model, [[4]], max_new_tokens=100, suppress_tokens=[END], pencil_drafts=False)
    assert len(calls) == len(passes) > 20


@pytest.mark.parametrize("use_dora", [False, True])
def test_lora_takes_effect(layout, use_dora):
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, use_dora=use_dora, lora_dropout=0.5)
    base = pencil_model("llama", dtype=torch.float32, num_attention_heads=2, head_dim=16)
    assert_logits_are_fresh(peft.get_peft_model(base, config).eval(), SCRIPTS, 1e-3)


def test_adapters_that_act_on_whole_sequences_are_refused():
    tuned = peft.get_peft_model(pencil_model(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(NotImplementedError, match="prompt tuning"):
        run(tuned, [[4]])
    adapted = peft.get_peft_model(pencil_model("llama"), peft.LoraConfig(task_type="CAUSAL_LM")).eval()
    with pytest.raises(NotImplementedError, match="adapter_names"):
        run(adapted, [[4]], adapter_names=["default"])


def test_a_model_offloaded_by_device_map_is_exact(tmp_path):
    reference = tiny_model("llama")
    reference.save_pretrained(tmp_path / "model")
    on_cpu = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"], "cpu")
    model = hf.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map=on_cpu | {"model.layers.1": "disk"}, offload_folder=tmp_path / "offload"
    )
    attach_generate(model)
    assert_logits_are_fresh(model, SCRIPTS, 1e-5, reference)


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        ("mamba", {}, "recurrent|linear_attention"),
        ("rwkv", {}, "recurrent"),
        ("recurrent_gemma", {}, "recurrent"),
        ("lfm2", {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]}, "conv"),
        ("qwen3_next", {}, "linear_attention"),
        ("llama4_text", {}, "chunked"),
        ("bloom", {}, "ALiBi"),
        ("t5", {}, "encoder-decoder"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic RoPE"),
    ],
)
def test_architectures_that_cannot_forget_are_refused(model_type, settings, cause):
    with pytest.raises(NotImplementedError, match=cause):
        check_architecture(hf.AutoConfig.for_model(model_type, **settings))


def test_a_model_without_markers_is_refused():
    model = pencil_model()
    del model.config.pencil
    with pytest.raises(ValueError, match="enable_pencil"):
        run(model, [[4]])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@torch.no_grad()
def test_the_cache_serves_a_loop_of_ones_own():
    model, cache = tiny_model("llama"), PencilCache()
    model(torch.tensor([[4, 5, CALL, 6, SEP, 7, 8]]), past_key_values=cache)
    cache.keep([2])
    model(torch.tensor([[7, 9]]), past_key_values=cache)
    cache.crop(-1)
    logits = model(torch.tensor([[8]]), past_key_values=cache).logits
    torch.testing.assert_close(logits[0, -1], model(torch.tensor([[4, 5, 7, 8]])).logits[0, -1])
