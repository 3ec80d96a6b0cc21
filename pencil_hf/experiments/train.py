"""Runs a recipe through the stock `Trainer`."""

import json
import os
from collections.abc import Callable, Collection
from dataclasses import replace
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

from ..hf.enable import enable_pencil
from ..solving import choose_device
from ..training.collator import PencilCollator
from ..training.small_model import muon, small_gpt2
from .card import command_for, describe_run
from .history import HISTORY_FILE, History, continued, wrong_tokens
from .recipes import Recipe
from .rows import edition_of_data, fresh_material, saved_material
from .run_folder import DIGEST_FILE, RecipeInCheckpoints, check_digest, resume_point, write_recipe, write_whole
from .warm_start import start_from
from .weak_spots import WEAK_SPOTS_FILE, find_weak_spots

EVALUATIONS = 20


def train(
    recipe: Recipe,
    folder: Path,
    *,
    resume: bool = False,
    exclude: Collection[Path] = (),
    workers: int | None = None,
    device: str | torch.device | None = None,
    on_evaluation: Callable[[dict[str, Any]], None] = lambda entry: None,
) -> PreTrainedModel:
    """Trains a model and saves it in `folder`, beside its recipe, its history and its last checkpoints.

    A run that resumes, or that trains on a file from `pencil data`, keeps the edition of that run or file.

    Args:
        exclude: Files of test problems, which are then never drawn.
        workers: Processes that make rows. By default none on a CPU, whose cores the model needs.
        device: Where this process trains. Several devices need a launcher, such as `accelerate launch`.
        on_evaluation: Called with each new entry of the history.
    """
    device = choose_device(device)
    if recipe.data:
        recipe = replace(recipe, edition=edition_of_data(Path(recipe.data), recipe.edition))
    recipe, checkpoint = resume_point(recipe, folder, resume)
    setting = recipe.setting
    material = saved_material(recipe, setting) if recipe.data else fresh_material(recipe, setting, exclude)
    if checkpoint:
        check_digest(material.digest, folder)
    set_seed(recipe.seed)
    model = _new_model(recipe, material.tokenizer)
    earlier_history = start_from(model, material.tokenizer, recipe.start_from) if recipe.start_from else []
    if checkpoint:  # a bundled model may have been trained further since the run began
        earlier_history = [entry for entry in earlier_history if entry["edition"] <= recipe.edition]
    if material.fits_setting:
        model.config.pencil_task = setting.to_config()
    enable_pencil(model, material.tokenizer)

    history = History(on_evaluation)
    trainer = Trainer(
        model,
        _arguments(recipe, folder, workers, device),
        train_dataset=material.train_rows,
        eval_dataset=material.test_rows,
        data_collator=PencilCollator(material.tokenizer, model=model),
        processing_class=material.tokenizer,
        optimizers=(muon(model, recipe.learning_rate) if recipe.architecture == "gpt2" else None, None),
        preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
        compute_metrics=wrong_tokens,
        callbacks=[history, RecipeInCheckpoints(recipe)],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.accelerator.wait_for_everyone()  # each process must have found the folder empty
    if trainer.is_world_process_zero():
        write_recipe(recipe, folder)
        write_whole(folder / DIGEST_FILE, material.digest)
    if recipe.search:
        spots = find_weak_spots(trainer, material.train_rows)
        material.train_rows.shares = {kind: spot["share"] for kind, spot in spots.items()}
        if trainer.is_world_process_zero():
            write_whole(folder / WEAK_SPOTS_FILE, json.dumps(spots, indent=2) + "\n")
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    entries = history.entries(trainer.state)
    if not entries or entries[-1]["step"] < recipe.steps:
        trainer.evaluate()
        entries = history.entries(trainer.state)

    entries = continued(earlier_history, entries, command_for(recipe, exclude), recipe.edition)
    model.config.use_cache = True  # Trainer turns it off
    if material.fits_setting:
        describe_run(model, recipe, setting, entries)
    if trainer.is_world_process_zero():
        model.save_pretrained(folder)
        write_whole(folder / HISTORY_FILE, "".join(json.dumps(entry) + "\n" for entry in entries))
    return model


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


class _OneDevice(TrainingArguments):
    """One device for each process. `Trainer` would spread a batch over all GPUs, and so run out of fresh problems."""

    @property
    def n_gpu(self) -> int:
        return min(1, super().n_gpu)

    @property
    def device(self) -> torch.device:
        stock = super().device  # which also sets accelerate up
        return self.distributed_state.device if self.distributed_state else stock


def _arguments(recipe: Recipe, folder: Path, workers: int | None, device: torch.device) -> TrainingArguments:
    interval = max(1, recipe.steps // EVALUATIONS)
    on_gpu = device.type != "cpu"
    if workers is None:
        workers = min(12, (os.cpu_count() or 1) - 1) if on_gpu else 0
    arguments = _OneDevice(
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
        bf16=has_fast_bfloat16(device),
        eval_strategy="steps",
        eval_steps=interval,
        logging_steps=interval,
        save_steps=interval,
        save_total_limit=2,
        include_num_input_tokens_seen="all",
        dataloader_num_workers=workers,
        dataloader_pin_memory=device.type == "cuda",
        report_to="none",
        disable_tqdm=True,
        seed=recipe.seed,
    )
    arguments.distributed_state.device = device
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return arguments


def has_fast_bfloat16(device: torch.device | None = None) -> bool:
    if (kind := choose_device(device).type) != "cpu":
        return kind == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
