"""Trains a tiny model in several ways, alone or under `accelerate launch`. Usage: worker.py FOLDER SCENARIO..."""

import os
import signal
import sys
from pathlib import Path

import torch
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from datasets import Dataset
from tiny_text import enabled, fib_rows
from transformers import Trainer, TrainerCallback, TrainingArguments, set_seed

from pencil_hf import PencilCollator, muon, tokenize_traces

ROWS = Dataset.from_list(fib_rows([0, 4, 1, 5, 2, 3, 6, 1]))
PROCESSES = int(os.environ.get("WORLD_SIZE", 1))


def trainer_for(folder, rows=ROWS, family="llama", window=2048, **settings):
    set_seed(0)
    model, tokenizer = enabled(family, dtype=torch.float32)
    settings = {"max_steps": 1, "save_strategy": "no", "disable_tqdm": True, "use_cpu": True, **settings}
    args = TrainingArguments(folder, per_device_train_batch_size=4 // PROCESSES, **settings)
    data = tokenize_traces(rows, tokenizer, window=window)
    return Trainer(model, args, PencilCollator(tokenizer, model=model), data, data)


def one_step(folder, **settings):
    """One plain step over all the rows, so that the saved weights are the first ones less the gradient."""
    step = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "gradient_accumulation_steps": 2}
    trainer = trainer_for(folder, **step, **settings)
    trainer.train()
    trainer.save_model()
    return trainer


def ddp(folder):
    trainer = one_step(folder, gradient_checkpointing=True)
    trainer.save_metrics("eval", trainer.evaluate())


def streaming(folder):
    one_step(folder, rows=ROWS.to_iterable_dataset(num_shards=4), accelerator_config={"dispatch_batches": False})


def uneven_stream(folder):
    """The shards give different numbers of windows, and repeat for ever."""
    settings = {"max_steps": 12, "gradient_accumulation_steps": 2, "accelerator_config": {"dispatch_batches": False}}
    trainer = trainer_for(folder, ROWS.to_iterable_dataset(num_shards=4).repeat(None), window=64, **settings)
    trainer.train()
    torch.save(trainer.model.state_dict(), folder / f"process-{trainer.args.process_index}.pt")


def fsdp(folder):
    # accelerate turns FSDP on for accelerators only, though all that follows that choice also runs on CPUs.
    choose = AcceleratorState.__init__

    def choose_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        choose(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            state.fsdp_plugin = fsdp_plugin

    AcceleratorState.__init__ = choose_fsdp
    trainer = one_step(folder, fsdp=True, fsdp_config={"version": 2, "state_dict_type": "FULL_STATE_DICT"})
    if not all(
        isinstance(weight, torch.distributed.tensor.DTensor) for weight in trainer.model.model.layers.parameters()
    ):
        raise RuntimeError("The model was not sharded.")


class Kill(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 5:
            os.kill(os.getpid(), signal.SIGKILL)


def long_run(folder, *, kill=False, resume=False):
    """With dropout, windows, Muon and a checkpoint in the middle of an epoch."""
    trainer = trainer_for(folder, family="gpt2", window=64, max_steps=9, save_strategy="steps", save_steps=3)
    trainer.optimizer = muon(trainer.model)
    if kill:
        trainer.add_callback(Kill())
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model()


def unbroken(folder):
    long_run(folder)


def killed(folder):
    long_run(folder, kill=True)


def resumed(folder):
    long_run(folder.with_name("killed"), resume=True)


if __name__ == "__main__":
    for scenario in sys.argv[2:]:
        globals()[scenario](Path(sys.argv[1]) / scenario)
    torch.distributed.barrier()
    os._exit(0)  # A gloo thread that lets go of a tensor while Python shuts down aborts the process.
