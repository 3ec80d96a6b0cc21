import huggingface_hub.constants
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tiny_text import bpe_tokenizer, enabled, fib_rows, plain_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, set_seed
from trl import SFTConfig, SFTTrainer

from pencil_hf import PencilCollator, enable_pencil, marker_rows, tokenize_traces

QUIET = {"use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True, "report_to": "none"}
ONE_STEP = {**QUIET, "max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}
TIED = pytest.mark.parametrize("tied", [True, False])


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)


def start(tied=False):
    set_seed(0)
    return enabled(dtype=torch.float32, tie_word_embeddings=tied, initializer_range=0.2)


def lora(model):
    return LoraConfig(r=16, target_modules="all-linear", trainable_token_indices=marker_rows(model))


def train(model, tokenizer, rows, args, trainer=Trainer, **extras):
    data, collator = tokenize_traces(rows, tokenizer), PencilCollator(tokenizer, model=model)
    trainer = trainer(model, args, collator, data, data, processing_class=tokenizer, **extras)
    trainer.train()
    return trainer


def writes(model, tokenizer, row):
    inputs = tokenizer(row["prompt"], return_tensors="pt")["input_ids"]
    settings = {"max_new_tokens": 80, "return_dict_in_generate": True, "output_trace": True}
    return tokenizer.decode(model.eval().generate(input_ids=inputs, pencil=True, **settings).traces[0][:-1])


def test_a_fully_fine_tuned_model_writes_its_trace(tmp_path):
    model, tokenizer = start()
    (row,) = rows = fib_rows([2])
    train(model, tokenizer, rows, TrainingArguments(tmp_path, max_steps=60, learning_rate=1e-2, **QUIET))
    assert writes(model, tokenizer, row) == row["completion"]


@TIED
def test_lora_learns_the_markers_then_saves_reloads_and_merges(tied, tmp_path):
    model, tokenizer = start(tied)
    model = get_peft_model(model, lora(model))
    (row,) = rows = fib_rows([2])
    train(model, tokenizer, rows, TrainingArguments(tmp_path, max_steps=100, learning_rate=2e-2, **QUIET))
    assert writes(model, tokenizer, row) == row["completion"]

    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    reloaded = PeftModel.from_pretrained(start(tied)[0], tmp_path / "adapter")
    enable_pencil(reloaded, tokenizer)
    assert writes(reloaded, tokenizer, row) == row["completion"]

    reloaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    enable_pencil(merged, tokenizer)
    assert writes(merged, tokenizer, row) == row["completion"]
    assert (tmp_path / "merged/custom_generate/generate.py").exists()


@TIED
def test_lora_that_could_never_write_a_marker_is_refused(tied, tmp_path):
    model, tokenizer = start(tied)
    config = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    with pytest.raises(ValueError, match="marker_rows"):
        train(model, tokenizer, fib_rows([2]), SFTConfig(tmp_path, **ONE_STEP), SFTTrainer, peft_config=config)


def test_plain_lora_is_fine_once_the_markers_are_trained(tmp_path):
    model, tokenizer = start()
    train(model, tokenizer, fib_rows([2]), TrainingArguments(tmp_path, **ONE_STEP))
    model = get_peft_model(model, LoraConfig(target_modules="all-linear"))
    assert train(model, tokenizer, fib_rows([2]), TrainingArguments(tmp_path, **ONE_STEP)).state.global_step == 1


@pytest.mark.parametrize(("tied", "adapter"), [(False, False), (True, True), (False, True)])
def test_trl_takes_the_same_step_as_trainer(tied, adapter, tmp_path):
    weights = []
    for trainer, arguments in ((Trainer, TrainingArguments), (SFTTrainer, SFTConfig)):
        model, tokenizer = start(tied)
        model = get_peft_model(model, lora(model)) if adapter else model
        args = arguments(tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2, **ONE_STEP)
        loss = train(model, tokenizer, fib_rows([1, 2, 3, 4]), args, trainer).evaluate()["eval_loss"]
        weights.append((loss, model.state_dict()))
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-5)


def test_a_trace_that_trl_has_truncated_is_refused(tmp_path):
    model, tokenizer = start()
    with pytest.raises(ValueError, match="max_length=None"):
        train(model, tokenizer, fib_rows([10]), SFTConfig(tmp_path, **ONE_STEP), SFTTrainer)
    trainer = train(model, tokenizer, fib_rows([10]), SFTConfig(tmp_path, max_length=None, **ONE_STEP), SFTTrainer)
    assert trainer.state.global_step == 1


ADAPTERS = {
    "copies": lambda model: {"modules_to_save": ["embed_tokens", "lm_head"]},
    "rows": lambda model: {"trainable_token_indices": marker_rows(model)},
    "lora": lambda model: {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_enabling_after_an_adapter_was_loaded_keeps_what_it_learned(kind, tmp_path):
    def base():
        model = plain_model(bpe_tokenizer(), dtype=torch.float32, tie_word_embeddings=False)
        model.resize_token_embeddings(model.config.vocab_size + 8, mean_resizing=False)  # rows to spare, as Qwen has
        return model

    enable_pencil(model := base(), tokenizer := bpe_tokenizer())
    trained = get_peft_model(model, LoraConfig(**{"target_modules": ["q_proj"]} | ADAPTERS[kind](model)))
    for weight in trained.parameters():
        weight.data += torch.randn_like(weight) * weight.requires_grad
    trained.save_pretrained(tmp_path, save_embedding_layers=False)
    enable_pencil(loaded := PeftModel.from_pretrained(base(), tmp_path), bpe_tokenizer())
    ids = tokenizer("a[CALL]b[SEP]c", return_tensors="pt")["input_ids"]
    torch.testing.assert_close(loaded(ids).logits, trained.eval()(ids).logits)


def test_an_adapter_around_embeddings_that_would_have_to_grow_is_refused():
    model = get_peft_model(plain_model(bpe_tokenizer()), LoraConfig(modules_to_save=["lm_head"]))
    with pytest.raises(ValueError, match="before the adapter"):
        enable_pencil(model, bpe_tokenizer())
