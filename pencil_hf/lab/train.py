"""Runs a recipe through the stock `Trainer`."""

import json
import time
from collections.abc import Collection
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AutoModelForCausalLM,
    GPTNeoXConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)

from ..bundled import load_model
from ..enable import enable_pencil
from ..tasks.setting import Setting
from ..training.collator import PencilCollator
from ..training.packing import UNSUPERVISED
from ..training.small_model import muon, small_gpt2
from .recipes import Recipe
from .rows import FreshRows

RECIPE_FILE = "recipe.json"
HISTORY_FILE = "history.jsonl"
EVALUATIONS = 20
EVALUATION_ROWS = 32


def train(
    recipe: Recipe,
    folder: Path,
    *,
    resume: bool = False,
    excluded: Collection[str] = (),
    workers: int = 0,
    callbacks: Collection[TrainerCallback] = (),
) -> PreTrainedModel:
    """Trains a model and saves it in `folder`, beside its recipe, its history and its last checkpoints."""
    checkpoint = _checkpoint_to_resume(recipe, folder, resume)
    setting = Setting(recipe.task, recipe.style, recipe.mode, recipe.max_size)
    tokenizer = setting.new_tokenizer()
    set_seed(recipe.seed)
    model = _new_model(recipe, tokenizer)
    model.config.pencil_task = setting.to_config()
    enable_pencil(model, tokenizer)

    test_recipe = replace(recipe, steps=EVALUATION_ROWS, rows=1, ramp=0)
    trainer = Trainer(
        model,
        _arguments(recipe, folder, workers),
        train_dataset=FreshRows(recipe, setting, tokenizer, excluded=excluded),
        eval_dataset=list(FreshRows(test_recipe, setting, tokenizer, test=True)),
        data_collator=PencilCollator(tokenizer, model=model),
        processing_class=tokenizer,
        optimizers=(muon(model, recipe.learning_rate) if recipe.architecture == "gpt2" else None, None),
        preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
        compute_metrics=_wrong_tokens,
        callbacks=[_Stopwatch(), *callbacks],
    )
    if trainer.is_world_process_zero():
        (folder / RECIPE_FILE).write_text(json.dumps(asdict(recipe), indent=2) + "\n")
    trainer.train(resume_from_checkpoint=checkpoint)

    model.config.use_cache = True  # Trainer turns it off
    if trainer.is_world_process_zero():
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        evaluations = (entry for entry in trainer.state.log_history if "eval_loss" in entry)
        (folder / HISTORY_FILE).write_text("".join(json.dumps(summarize(entry)) + "\n" for entry in evaluations))
    return model


def summarize(entry: dict[str, Any]) -> dict[str, Any]:
    """What one of `Trainer`'s evaluations says of a run's cost and progress."""
    return {
        "step": entry["step"],
        "tokens": entry["num_input_tokens_seen"],
        "seconds": round(entry["seconds"]),
        "cpu_seconds": round(entry["cpu_seconds"]),
        "loss": entry["eval_loss"],
        "wrong_tokens": entry["eval_wrong_tokens"],
    }


def _checkpoint_to_resume(recipe: Recipe, folder: Path, resume: bool) -> str | None:
    if not folder.exists() or not any(folder.iterdir()):
        return None
    if not resume:
        raise ValueError(f"{folder} is not empty; pass --resume to continue the run in it, or choose another folder")
    if not (folder / RECIPE_FILE).exists() or json.loads((folder / RECIPE_FILE).read_text()) != asdict(recipe):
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
    if source := recipe.start_from:
        earlier = load_model(source)
        shapes, wanted = ({name: weight.shape for name, weight in m.state_dict().items()} for m in (earlier, model))
        if shapes != wanted:
            raise ValueError(f"cannot start from {source}: its size or vocabulary differs from the recipe's")
        model.load_state_dict(earlier.state_dict())
    return model


def _arguments(recipe: Recipe, folder: Path, workers: int) -> TrainingArguments:
    interval = max(1, recipe.steps // EVALUATIONS)
    on_gpu = torch.cuda.is_available()
    return TrainingArguments(
        str(folder),
        max_steps=recipe.steps,
        per_device_train_batch_size=recipe.rows,
        per_device_eval_batch_size=1,
        train_sampling_strategy="sequential",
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


def _wrong_tokens(result: Any) -> dict[str, float]:
    """The share of the solver's tokens that the model, shown the ones before, would not have chosen."""
    guesses, targets = result.predictions[:, :-1], result.label_ids[:, 1:]
    return {"wrong_tokens": float((guesses != targets)[targets != UNSUPERVISED].mean())}


class _Stopwatch(TrainerCallback):
    """Adds the time spent so far, over all resumptions, to each entry of the log."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        last = state.log_history[-1] if state.log_history else {}
        self.started = time.monotonic() - last.get("seconds", 0)
        self.cpu_started = time.process_time() - last.get("cpu_seconds", 0)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        state.log_history[-1] |= {
            "seconds": time.monotonic() - self.started,
            "cpu_seconds": time.process_time() - self.cpu_started,
        }
