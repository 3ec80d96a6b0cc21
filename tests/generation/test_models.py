"""Ways to hold a model: attached or inherited, copied, adapted, in training, or of a kind that is refused."""

import copy
import pickle
import sys
import threading

import peft
import pytest
import torch
import transformers as hf
from generation.naive import CALL, RETURN, SEP, assert_logits_are_fresh, pencil_model, run, stock_model
from tiny import END, tiny_model

from pencil_hf import Engine, PencilCache, PencilGenerationMixin, disable_pencil
from pencil_hf.hf.loading import attach_rule
from pencil_hf.runners.architecture import check_architecture

SCRIPTS = {(4,): [CALL, 6, 7, SEP, 8, RETURN] * 6 + [END], (5, 6, CALL): [SEP, 9, 9, RETURN, END]}


class PencilGPT2(PencilGenerationMixin, hf.GPT2LMHeadModel):
    pass


def test_a_class_with_the_mixin_follows_the_rule():
    stock, prompt = tiny_model("gpt2"), torch.tensor([[4, CALL, 5, SEP]])
    mixed = PencilGPT2(stock.config).double().eval()
    mixed.load_state_dict(stock.state_dict())
    assert torch.equal(mixed.generate(prompt, pencil=False, max_new_tokens=5), stock.generate(prompt, max_new_tokens=5))
    assert_logits_are_fresh(mixed, SCRIPTS, 1e-9)
    torch.testing.assert_close(
        mixed(torch.tensor([[4, CALL, SEP, 5, RETURN]])).logits[0, -1], stock(torch.tensor([[4, 5]])).logits[0, -1]
    )


def test_the_rule_can_be_taken_off():
    model, stock, ids = pencil_model(), tiny_model("gpt2"), torch.tensor([[4, CALL, SEP, 5, RETURN]])
    assert not torch.allclose(model(ids).logits, stock(ids).logits)
    disable_pencil(model)
    assert torch.equal(model(ids).logits, stock(ids).logits)
    assert torch.equal(model.generate(ids, max_new_tokens=9), stock.generate(ids, max_new_tokens=9))
    assert list(map(type, model.modules())) == list(map(type, stock.modules()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_generates_with_its_own_weights(duplicate):
    model = pencil_model()
    attach_rule(model)
    other = duplicate(model)
    other.load_state_dict(tiny_model("gpt2", seed=1).state_dict())
    assert_logits_are_fresh(other, SCRIPTS, 1e-9)


@pytest.mark.parametrize("change", ["in place", "new data", "new parameter", "new module"])
@pytest.mark.parametrize("name", ["model.layers.0.mlp.up_proj", "model.norm"])
def test_changed_weights_take_effect_in_the_next_call(name, change, passes):
    model = stock_model("gemma")  # Its norms scale by one plus their weight, which the program works out beforehand.
    assert_logits_are_fresh(model, SCRIPTS, 1e-4)
    module = model.get_submodule(name)
    if change == "in place":
        module.weight.data.neg_()
    elif change == "new data":
        module.weight.data = -module.weight.data
    elif change == "new parameter":
        module.weight = torch.nn.Parameter(-module.weight.data)
    else:
        model.set_submodule(name, copy.deepcopy(module))
        model.get_submodule(name).weight.data.neg_()
    assert_logits_are_fresh(model, SCRIPTS, 1e-4)
    assert passes[-1][0].workspace


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_model_in_training_is_exact_and_left_as_it_was(family, runner):
    model = pencil_model(family, dtype=torch.float32, use_cache=False, attention_dropout=0.5)
    reference = copy.deepcopy(model)
    model.gradient_checkpointing_enable()
    model.train()
    model.get_input_embeddings().eval()
    modes = [module.training for module in model.modules()]
    assert_logits_are_fresh(model, SCRIPTS, 1e-3, reference)
    assert [module.training for module in model.modules()] == modes
    assert (model.config._attn_implementation, model.config.use_cache) == ("sdpa", False)
    model(torch.tensor([[4, 5]]), labels=torch.tensor([[4, 5]])).loss.backward()


def test_two_threads_on_a_model_in_training_get_no_dropout():
    """The first thread leaves its pass while the second is in the middle of one."""
    model = pencil_model(resid_pdrop=0.5)
    expected, modes = run(model, [[4]], max_new_tokens=1, output_logits=True).logits, []
    entered, left = threading.Event(), threading.Event()
    other = threading.Thread(
        target=lambda: modes.append(run(model, [[4]], max_new_tokens=1, output_logits=True).logits)
    )

    def pause(*_):
        if threading.current_thread() is other:
            entered.set()
            assert left.wait(60)
        else:
            other.start()
            assert entered.wait(60)

    model.train().transformer.wte.register_forward_hook(pause)
    run(model, [[4]], max_new_tokens=1)
    left.set()
    other.join()
    torch.testing.assert_close(modes, [expected])
    assert all(module.training for module in model.modules())


def halved(module, args, output):
    return output / 2 if isinstance(module, torch.nn.Linear) else None


@pytest.mark.parametrize(
    "way", ["hook", "global hook", "class", "instance", "function", "attention", "attention by name"]
)
def test_what_a_user_changes_after_a_warm_call_takes_effect(way, monkeypatch, request):
    model = stock_model("llama")
    before = assert_logits_are_fresh(model, SCRIPTS, 1e-4).logits
    layer, forward, sdpa = model.model.layers[0].mlp.up_proj, torch.nn.Linear.forward, hf.AttentionInterface()["sdpa"]

    def centred(module, query, key, value, mask, **settings):
        return sdpa(module, query, key, value - value[:, :, :1], mask, **settings)

    if way == "hook":
        layer.register_forward_hook(lambda module, *rest: halved(module, *rest) if module is layer else 1 / 0)
    elif way == "global hook":
        request.addfinalizer(torch.nn.modules.module.register_module_forward_hook(halved).remove)
    elif way == "class":
        monkeypatch.setattr(torch.nn.Linear, "forward", lambda self, x: forward(self, x) / 2)
    elif way == "function":
        monkeypatch.setattr(sys.modules[type(model).__module__], "rotate_half", lambda x: x)
    elif way == "instance":
        layer.forward = lambda x: forward(layer, x) / 2
    else:
        name = "sdpa" if way == "attention" else "centred"
        monkeypatch.setitem(hf.AttentionInterface._global_mapping, name, centred)
        monkeypatch.setitem(hf.AttentionMaskInterface._global_mapping, name, hf.AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation(name)
    assert not torch.allclose(assert_logits_are_fresh(model, SCRIPTS, 1e-4).logits[2], before[2])


def test_a_hook_added_between_two_steps_sees_every_later_pass():
    engine, calls = Engine(stock_model("llama")), []
    engine.add_request([4], suppress_tokens=[END, RETURN])
    for _ in range(5):
        engine.step()
    engine.model.lm_head.register_forward_hook(lambda *args: calls.append(1))
    for _ in range(5):
        engine.step()
    assert len(calls) == 5


def test_an_adapter_that_is_turned_off_stops_acting():
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(stock_model("llama"), config).eval()
    adapted = assert_logits_are_fresh(model, SCRIPTS, 1e-4).logits
    with model.disable_adapter():
        assert not torch.allclose(assert_logits_are_fresh(model, SCRIPTS, 1e-4).logits[0], adapted[0])


def test_an_adapter_that_is_merged_acts_once():
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(stock_model("llama"), config).eval()
    for change in (model.merge_adapter, model.unmerge_adapter, lambda: None):
        assert_logits_are_fresh(model, SCRIPTS, 1e-4)
        change()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_the_default_dtype_does_not_matter(dtype, request):
    model = stock_model("llama")
    expected = run(model, [[4, 5]], max_new_tokens=9, output_logits=True).logits
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(dtype)
    torch.testing.assert_close(run(model, [[4, 5]], max_new_tokens=9, output_logits=True).logits, expected)


def test_a_model_whose_config_asks_for_router_logits_generates(runner):
    assert_logits_are_fresh(stock_model("mixtral", output_router_logits=True), SCRIPTS, 1e-4)


def test_a_compiled_model_generates_and_trains():
    model, ids = stock_model("llama", num_hidden_layers=1), torch.tensor([[4, *SCRIPTS[4,]]])
    expected, trace = model(ids).logits, run(model, [[4, 5]], max_new_tokens=3).traces
    model.forward = torch.compile(model.forward, backend="eager")
    torch.testing.assert_close(model(ids).logits, expected)
    assert run(model, [[4, 5]], max_new_tokens=3).traces == trace


def test_adaption_prompts_take_effect():
    config = peft.AdaptionPromptConfig(task_type="CAUSAL_LM", adapter_len=3, adapter_layers=2)
    model = peft.get_peft_model(stock_model("llama"), config).eval()
    for name, parameter in model.named_parameters():
        if "adaption_gate" in name:
            parameter.data.fill_(0.5)
    assert_logits_are_fresh(model, SCRIPTS, 1e-4)


def test_generate_batch_is_refused():
    with pytest.raises(NotImplementedError, match="generate_batch"):
        pencil_model().generate_batch([[4, 5]])


@pytest.mark.parametrize("use_dora", [False, True])
def test_lora_takes_effect(runner, use_dora):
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
    attach_rule(model)
    assert_logits_are_fresh(model, SCRIPTS, 1e-5, reference)


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        ("t5", {}, "encoder-decoder"),
        ("bert", {}, "bidirectional"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
    ],
)
def test_what_is_no_causal_lm_is_refused(model_type, settings, cause):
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
