"""Runs a recipe through the stock `Trainer`."""

import json
import logging
import os
import sys
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR
from transformers import (
    GPTNeoXForCausalLM,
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
from ..training.muon import muon
from ..training.precision import has_fast_bfloat16
from ..training.small_model import neox_config, small_gpt2, small_neox
from .card import describe_run
from .hints import LossWithHints
from .history import HISTORY_FILE, History, continued, wrong_tokens
from .recipes import Recipe
from .rows import Material, edition_of_data, fresh_material, saved_material
from .run_folder import DIGEST_FILE, RecipeInCheckpoints, check_digest, resume_point, write_recipe, write_whole
from .schedule import Schedule
from .stretch import RandomStretch
from .warm_start import start_from
from .weak_spots import WEAK_SPOTS_FILE, find_weak_spots


def _papers_model(tokenizer: PreTrainedTokenizerBase, **shape: int) -> PreTrainedModel:
    return GPTNeoXForCausalLM(neox_config(tokenizer, **shape, rotary=1.0))


ARCHITECTURES: dict[str, Callable[..., PreTrainedModel]] = {
    "neox": small_neox,
    "gpt2": small_gpt2,
    "rotary": _papers_model,
}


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
    return fit(recipe, material, folder, checkpoint, workers, device, on_evaluation)


def fit(
    recipe: Recipe,
    material: Material,
    folder: Path,
    checkpoint: Path | None,
    workers: int | None,
    device: torch.device,
    on_evaluation: Callable[[dict[str, Any]], None],
) -> PreTrainedModel:
    """What every run does, whether its task is built in or the user's."""
    if checkpoint:
        check_digest(material.digest, folder)
    set_seed(recipe.seed)
    shape = {name: getattr(recipe, name) for name in ("layers", "width", "heads", "context")}
    model = ARCHITECTURES[recipe.architecture](material.tokenizer, **shape)
    earlier_history = start_from(model, material.tokenizer, recipe.start_from) if recipe.start_from else []
    if checkpoint:  # a bundled model may have been trained further since the run began
        earlier_history = [entry for entry in earlier_history if entry["edition"] <= recipe.edition]
        _restore(model, checkpoint)
    model.config.update(material.config)
    enable_pencil(model, material.tokenizer)

    history, schedule = History(on_evaluation), Schedule(recipe, material.trace_length, checkpoint)
    optimizer = None if recipe.architecture == "rotary" else muon(model, recipe.learning_rate)
    hints = recipe.setting.wording.hints if recipe.hints else None
    trainer = Trainer(
        model,
        _arguments(recipe, schedule, folder, workers, device),
        train_dataset=material.train_rows,
        eval_dataset=material.test_rows,
        data_collator=PencilCollator(material.tokenizer, model=model),
        processing_class=material.tokenizer,
        compute_loss_func=hints and LossWithHints(hints, material.tokenizer),
        optimizers=(optimizer, None),
        preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
        compute_metrics=wrong_tokens,
        callbacks=[history, schedule, RecipeInCheckpoints(recipe)],
    )
    trainer.lr_scheduler = LambdaLR(trainer.create_optimizer(), schedule.factor)
    if recipe.stretch > 1:
        trainer.add_callback(RandomStretch(model, recipe.stretch))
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
    try:
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    finally:
        logging.getLogger("transformers.trainer").removeFilter(_is_news)
    entries = history.entries(trainer.state)
    if not entries or entries[-1]["step"] < schedule.end:
        trainer.evaluate()
        entries = history.entries(trainer.state)
    if recipe.until_learned:
        entries[-1]["stopped"] = schedule.reason

    entries = continued(earlier_history, entries, material.command, recipe.edition)
    model.config.use_cache = True  # Trainer turns it off
    if material.subject:
        describe_run(model, material.subject, entries)
    if trainer.is_world_process_zero():
        model.save_pretrained(folder)
        write_whole(folder / HISTORY_FILE, "".join(json.dumps(entry) + "\n" for entry in entries))
    return model


def _restore(model: PreTrainedModel, checkpoint: Path) -> None:
    """`Trainer` skips, with a warning, the weights that are saved under another name, as GPT-NeoX's head is."""
    model.load_state_dict(type(model).from_pretrained(checkpoint).state_dict())
    logging.getLogger("transformers.trainer").addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    return not record.getMessage().endswith(("loaded: ['lm_head.weight'].", "loaded: ['embed_out.weight']."))


class _OneDevice(TrainingArguments):
    """One device for each process. `Trainer` would spread a batch over all GPUs, and so run out of fresh problems."""

    @property
    def n_gpu(self) -> int:
        return min(1, super().n_gpu)

    @property
    def device(self) -> torch.device:
        stock = super().device  # which also sets accelerate up
        return self.distributed_state.device if self.distributed_state else stock


def _arguments(
    recipe: Recipe, schedule: Schedule, folder: Path, workers: int | None, device: torch.device
) -> TrainingArguments:
    on_gpu = device.type != "cpu"
    if workers is None:
        workers = min(12, (os.cpu_count() or 1) - 1) if on_gpu else 0
    arguments = _OneDevice(
        str(folder),
        max_steps=schedule.end,
        per_device_train_batch_size=recipe.rows,
        per_device_eval_batch_size=1,
        train_sampling_strategy="random" if recipe.data else "sequential",
        learning_rate=recipe.learning_rate,
        use_cpu=not on_gpu,
        bf16=has_fast_bfloat16(device),
        eval_strategy="steps",
        eval_steps=schedule.interval,
        logging_steps=schedule.interval,
        save_steps=schedule.interval,
        save_total_limit=2,
        include_num_input_tokens_seen="all",
        dataloader_num_workers=workers,
        # By default each worker would import torch and the user's script again, and could not take a local function.
        dataloader_multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
        dataloader_pin_memory=device.type == "cuda",
        report_to="none",
        disable_tqdm=True,
        seed=recipe.seed,
    )
    arguments.distributed_state.device = device
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return arguments
