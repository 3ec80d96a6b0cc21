"""llama.cpp as a contender: the same rule, with its own cache removal and continuous batching."""

import ctypes
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch

from pencil_hf.core.rule import replay
from pencil_hf.core.sequence import Sequence

from .conversion import write_gguf
from .timing import Timing, now, timed
from .workloads import Job

BATCH_TOKENS = 2048


@dataclass(frozen=True)
class Settings:
    weights: str = "bf16"
    keys: str = "f16"
    flash_attention: bool = False
    unified_cache: bool = False
    sequences: int = 1
    threads: int = 1


class Decoder:
    """One llama.cpp context. A row's place in `active` is its sequence."""

    def __init__(self, context: Any, settings: Settings, vocabulary: int) -> None:
        self.context, self.settings, self.vocabulary = context, settings, vocabulary
        self.memory = llama_cpp.llama_get_memory(context)
        self.batch = llama_cpp.llama_batch_init(BATCH_TOKENS, 0, 1)
        self.tokens, self.positions, counts, self.wanted = (
            np.ctypeslib.as_array(getattr(self.batch, name), (BATCH_TOKENS,))
            for name in ("token", "pos", "n_seq_id", "logits")
        )
        counts[:] = 1
        self.sequence_ids = [self.batch.seq_id[index] for index in range(BATCH_TOKENS)]
        self.prompt_seconds = 0.0

    def write(self, job: Job) -> list[Any]:
        """Each row's tokens. A waiting row takes the place of one that has finished."""
        rows = job.rows()
        waiting = deque(rows)
        active: list[Sequence] = []
        while waiting or active:
            while waiting and len(active) < self.settings.sequences:
                self._read_prompt(len(active), waiting[0])
                active.append(waiting.popleft())
            logits = self.next_logits(active)
            for slot, (row, best) in enumerate(zip(active, logits.argmax(-1).tolist(), strict=True)):
                if row.append(job.choose(row, best, logits[slot])):
                    llama_cpp.llama_memory_seq_rm(self.memory, slot, row.cached, -1)
            for slot in reversed(range(len(active))):
                if active[slot].stop_reason:
                    self._retire(slot, active)
        return [row.trace for row in rows]

    def next_logits(self, active: list[Sequence]) -> np.ndarray:
        """`[rows, vocabulary]`, from one batch of all unread tokens."""
        if sum([len(row.context) - row.cached for row in active]) > BATCH_TOKENS:
            for slot, row in enumerate(active):
                self._read_all_but_last(slot, row)
        self._decode([(slot, row.cached, row.context[row.cached :]) for slot, row in enumerate(active)], wanted=True)
        logits = llama_cpp.llama_get_logits(self.context)
        size = len(active) * self.vocabulary
        values = (ctypes.c_float * size).from_address(ctypes.addressof(logits.contents))
        return np.frombuffer(memoryview(values), np.float32).reshape(len(active), -1)

    def _read_prompt(self, slot: int, row: Sequence) -> None:
        start = now()
        self._read_all_but_last(slot, row)
        llama_cpp.llama_synchronize(self.context)
        self.prompt_seconds += now() - start

    def _read_all_but_last(self, slot: int, row: Sequence) -> None:
        while piece := row.context[row.cached : -1][:BATCH_TOKENS]:
            self._decode([(slot, row.cached, piece)], wanted=False)
            row.cached += len(piece)

    def _decode(self, reads: list[tuple[int, int, list[int]]], wanted: bool) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        lasts = []
        for slot, start, read in reads:
            for sequence_id in self.sequence_ids[len(tokens) : len(tokens) + len(read)]:
                sequence_id[0] = slot
            tokens += read
            positions += range(start, start + len(read))
            lasts.append(len(tokens) - 1)
        count = self.batch.n_tokens = len(tokens)
        self.tokens[:count], self.positions[:count], self.wanted[:count] = tokens, positions, 0
        self.wanted[lasts] = wanted
        if status := llama_cpp.llama_decode(self.context, self.batch):
            raise RuntimeError(f"llama_decode returned {status}")

    def _retire(self, slot: int, active: list[Sequence]) -> None:
        """Moves the last row into the gap, since llama.cpp splits a batch where sequence numbers skip."""
        last = active.pop()
        llama_cpp.llama_memory_seq_rm(self.memory, slot, -1, -1)
        if slot < len(active):
            llama_cpp.llama_memory_seq_cp(self.memory, len(active), slot, -1, -1)
            llama_cpp.llama_memory_seq_rm(self.memory, len(active), -1, -1)
            active[slot] = last


@llama_cpp.llama_log_callback
def _keep_quiet(level: int, text: bytes, data: Any) -> None:
    pass


@cache
def _start_backend() -> None:
    llama_cpp.llama_log_set(_keep_quiet, ctypes.c_void_p(0))
    llama_cpp.llama_backend_init()


def runs_on(device: str) -> bool:
    _start_backend()
    return device == "cpu" or llama_cpp.llama_supports_gpu_offload()


@contextmanager
def decoder(model: Any, folder: Path, settings: Settings, job: Job) -> Iterator[Decoder]:
    """Converts the model into `folder` if it is not there yet, and opens it with the context that `job` needs."""
    _start_backend()
    path = folder / f"{settings.weights}.gguf"
    if not path.exists():
        write_gguf(model, path, settings.weights)
    model_params = llama_cpp.llama_model_default_params()
    model_params.n_gpu_layers = 0 if model.device.type == "cpu" else -1

    peak = max(replay(*each, job.markers).peak_context for each in zip(job.prompts, job.traces, strict=True))
    # A trained model that strays from the expected trace may need all of its context.
    length = peak if job.forced else model.config.max_position_embeddings
    params = llama_cpp.llama_context_default_params()
    params.n_ctx = -(-length // 256) * 256 * settings.sequences
    params.n_batch, params.n_seq_max, params.kv_unified = BATCH_TOKENS, settings.sequences, settings.unified_cache
    params.n_threads = params.n_threads_batch = settings.threads
    params.flash_attn_type = int(settings.flash_attention)
    params.type_k = params.type_v = gguf.GGMLQuantizationType[settings.keys.upper()]

    with ExitStack() as stack:
        if not (loaded := llama_cpp.llama_model_load_from_file(bytes(path), model_params)):
            raise RuntimeError(f"llama.cpp could not load the converted {model.config.model_type} model")
        stack.callback(llama_cpp.llama_model_free, loaded)
        if not (context := llama_cpp.llama_init_from_model(loaded, params)):
            raise RuntimeError(f"llama.cpp refused {settings}")
        stack.callback(llama_cpp.llama_free, context)
        opened = Decoder(context, settings, model.config.vocab_size)
        stack.callback(llama_cpp.llama_batch_free, opened.batch)
        yield opened


def _changes(job: Job) -> list[dict[str, Any]]:
    """The settings to try, those that matter most first."""
    batch_sizes = [{"sequences": count} for count in (16, 4, 8, 1, 64) if 1 < job.at_once >= count]
    return [
        {"flash_attention": True},
        *batch_sizes[:2],
        {"threads": 1},
        {"keys": "bf16"},
        {"weights": "f16"},
        *batch_sizes[2:],
        {"weights": "bf16"},
        {"weights": "f32"},
        *([{"unified_cache": True}] if batch_sizes else []),
    ]


def tune(model: Any, folder: Path, job: Job, stretch: int, seconds: float) -> tuple[Settings, int]:
    """Changes one setting at a time and keeps what is quicker on a sample. Also returns how many were tried."""

    def cost(settings: Settings) -> tuple[int, float]:
        """The stretches that came out wrong, and the seconds that the whole job would take."""
        trial = job.sample(max(settings.sequences, min(job.at_once, 16), 3), stretch)
        with decoder(model, folder, settings, trial) as opened:
            start = now()
            same, count = trial.same(opened.write(trial))
            reading, writing = opened.prompt_seconds, now() - start - opened.prompt_seconds
        return count - same, reading * job.prompt_tokens / trial.prompt_tokens + writing * job.tokens / trial.tokens

    # Rounding to 16 bits can change a trained model's choice, so such a model starts from the weights it has.
    weights = "bf16" if job.forced or model.dtype == torch.bfloat16 else "f32"
    sequences = min(job.at_once, 16 if model.device.type == "cpu" else 64)
    best = Settings(weights=weights, sequences=sequences, threads=torch.get_num_threads())
    costs = {best: cost(best)}
    deadline = now() + seconds
    for change in _changes(job):
        if (settings := replace(best, **change)) not in costs and now() < deadline:
            costs[settings] = cost(settings)
            best = min(costs, key=costs.__getitem__)
    return best, len(costs)


def time_llama(model: Any, job: Job, stretch: int, tuning_seconds: float) -> Timing:
    """Converting, loading and tuning are not timed."""
    with TemporaryDirectory() as folder:
        settings, tried = tune(model, Path(folder), job, stretch, tuning_seconds)
        with decoder(model, Path(folder), settings, job) as opened:
            seconds, written = timed(lambda: opened.write(job))
    details = {**asdict(settings), "settings_tried": tried, "rows": len(written), "version": llama_cpp.__version__}
    return Timing(sum(map(len, written)) / seconds, details, job.same(written))
