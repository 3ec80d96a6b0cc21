"""Runs a recipe through the stock `Trainer`."""

import json
import os
from collections.abc import Callable, Collection
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    GPTNeoXConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PrinterCallback,
    Trainer,
    TrainingArguments,
    set_seed,
)

from ..bundled import load_model
from ..hf.enable import enable_pencil
from ..tasks.setting import Setting
from ..training.collator import PencilCollator
from ..training.small_model import muon, small_gpt2
from .card import command_for, describe_run
from .history import HISTORY_FILE, History, continued, read_history, wrong_tokens
from .recipes import Recipe
from .rows import fresh_material, saved_material

RECIPE_FILE = "recipe.json"
DIGEST_FILE = "data.sha256"
EVALUATIONS = 20


def train(
    recipe: Recipe,
    folder: Path,
    *,
    resume: bool = False,
    exclude: Collection[Path] = (),
    workers: int | None = None,
    on_evaluation: Callable[[dict[str, Any]], None] = lambda entry: None,
) -> PreTrainedModel:
    """Trains a model and saves it in `folder`, beside its recipe, its history and its last checkpoints.

    Args:
        exclude: Files of test problems, which are then never drawn.
        workers: Processes that make rows. By default none on a CPU, whose cores the model needs.
        on_evaluation: Called with each new entry of the history.
    """
    checkpoint = _checkpoint_to_resume(recipe, folder, resume)
    setting = Setting(recipe.task, recipe.style, recipe.mode, recipe.max_size)
    material = saved_material(recipe, setting) if recipe.data else fresh_material(recipe, setting, exclude)
    if checkpoint and (folder / DIGEST_FILE).exists() and (folder / DIGEST_FILE).read_text() != material.digest:
        raise ValueError(f"the run in {folder} began with other --exclude or --data files; resume it with the same")
    set_seed(recipe.seed)
    model = _new_model(recipe, material.tokenizer)
    earlier_history = _start_from(model, recipe.start_from) if recipe.start_from else []
    if material.fits_setting:
        model.config.pencil_task = setting.to_config()
    enable_pencil(model, material.tokenizer)

    history = History(on_evaluation)
    trainer = Trainer(
        model,
        _arguments(recipe, folder, workers),
        train_dataset=material.train_rows,
        eval_dataset=material.test_rows,
        data_collator=PencilCollator(material.tokenizer, model=model),
        processing_class=material.tokenizer,
        optimizers=(muon(model, recipe.learning_rate) if recipe.architecture == "gpt2" else None, None),
        preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
        compute_metrics=wrong_tokens,
        callbacks=[history],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.accelerator.wait_for_everyone()  # each process must have found the folder empty
    if trainer.is_world_process_zero():
        (folder / RECIPE_FILE).write_text(json.dumps(asdict(recipe), indent=2) + "\n")
        (folder / DIGEST_FILE).write_text(material.digest)
    trainer.train(resume_from_checkpoint=checkpoint)
    entries = history.entries(trainer.state)
    if not entries or entries[-1]["step"] < recipe.steps:
        trainer.evaluate()
        entries = history.entries(trainer.state)

    entries = continued(earlier_history, entries, command_for(recipe, exclude))
    model.config.use_cache = True  # Trainer turns it off
    if material.fits_setting:
        describe_run(model, recipe, setting, entries)
    if trainer.is_world_process_zero():
        model.save_pretrained(folder)
        (folder / HISTORY_FILE).write_text("".join(json.dumps(entry) + "\n" for entry in entries))
    return model


def _checkpoint_to_resume(recipe: Recipe, folder: Path, resume: bool) -> str | None:
    if not folder.exists() or not any(folder.iterdir()):
        return None
    if not resume:
        raise ValueError(f"{folder} is not empty; pass --resume to continue the run in it, or choose another folder")
    if not (folder / RECIPE_FILE).exists() or Recipe(**json.loads((folder / RECIPE_FILE).read_text())) != recipe:
        raise ValueError(f"{folder} does not hold a run of this recipe, so it cannot be resumed")
    # Trainer writes its state last, so a checkpoint without one was interrupted.
    whole = [state.parent for state in folder.glob("checkpoint-*/trainer_state.json") if state.stat().st_size]
    return str(max(whole, key=lambda path: int(path.name.split("-")[1]))) if whole else None


def _new_model(recipe: Recipe, tokenizer: PreTrainedTokenizerBase) -> PreTrainedModel:
    if recipe.architecture == "gpt2":
        model = small_gpt2(
            tokenizer, layers=recipe.layers, width=recipe.width, heads=recipe.heads, context=recipe.context
        )
    else:
        config = GPTNeoXConfig(
            vocab_size=len(tokenizer),
            hidden_size=recipe.width,
            intermediate_size=4 * recipe.width,
            num_hidden_layers=recipe.layers,
            num_attention_heads=recipe.heads,
            max_position_embeddings=recipe.context,
            rope_parameters={"rope_type": "default", "rope_theta": 10_000.0, "partial_rotary_factor": 1.0},
            use_parallel_residual=False,
            bos_token_id=tokenizer.bos_token_id,
            eos_token_id=tokenizer.eos_token_id,
        )
        model = AutoModelForCausalLM.from_config(config)
    return model


def _start_from(model: PreTrainedModel, source: str) -> list[dict[str, Any]]:
    """Gives `model` the weights of `source`, and returns the history behind them."""
    earlier = load_model(source)
    shapes, wanted = ({name: weight.shape for name, weight in m.state_dict().items()} for m in (earlier, model))
    if shapes != wanted:
        raise ValueError(f"cannot start from {source}: its size or vocabulary differs from the recipe's")
    model.load_state_dict(earlier.state_dict())
    return read_history(earlier.name_or_path)


def _arguments(recipe: Recipe, folder: Path, workers: int | None) -> TrainingArguments:
    interval = max(1, recipe.steps // EVALUATIONS)
    on_gpu = torch.cuda.is_available()
    if workers is None:
        workers = min(12, (os.cpu_count() or 1) - 1) if on_gpu else 0
    return TrainingArguments(
        str(folder),
        max_steps=recipe.steps,
        per_device_train_batch_size=recipe.rows,
        per_device_eval_batch_size=1,
        train_sampling_strategy="random" if recipe.data else "sequential",
        learning_rate=recipe.learning_rate,
        # Most of the accuracy comes while the rate falls to zero.
        lr_scheduler_type="warmup_stable_decay",
        lr_scheduler_kwargs={"num_decay_steps": recipe.steps // 2, "decay_type": "linear"},
        warmup_steps=min(50, recipe.steps // 10),
        use_cpu=not on_gpu,
        bf16=has_fast_bfloat16(),
        eval_strategy="steps",
        eval_steps=interval,
        logging_steps=interval,
        save_steps=interval,
        save_total_limit=2,
        include_num_input_tokens_seen="all",
        dataloader_num_workers=workers,
        dataloader_pin_memory=on_gpu,
        report_to="none",
        disable_tqdm=True,
        seed=recipe.seed,
    )


def has_fast_bfloat16() -> bool:
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
