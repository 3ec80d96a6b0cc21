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
from pencil_hf.serving.conversion import write_gguf

from .timing import Timing, now, timed
from .workloads import Job

BATCH_TOKENS = 2048
_tuned: dict[str, Any] = {}


@dataclass(frozen=True)
class Settings:
    weights: str = "bf16"
    keys: str = "f16"
    flash_attention: bool = False
    unified_cache: bool = False
    sequences: int = 1
    threads: int = 1
    draft: int = 0  # the most tokens in an n-gram draft
    ngram: int = 4


class NgramLookup:
    """Drafts like llama-server's `ngram-mod`, which its C API lacks: what last followed the same n tokens."""

    def __init__(self, settings: Settings) -> None:
        self.size, self.most = settings.ngram, settings.draft
        self.successors: dict[tuple[int, ...], int] = {}

    def learn(self, context: list[int], token: int) -> None:
        self.successors[tuple(context[-self.size :])] = token

    def draft(self, row: Sequence) -> list[int]:
        if not row.generated_tokens:
            starts = (row.context[skipped:] for skipped in range(self.size))
            self.successors.update(zip(zip(*starts, strict=False), row.context[self.size :], strict=False))
        key, draft = tuple(row.context[-self.size :]), []
        for _ in range(min(self.most, row.room)):
            if (token := self.successors.get(key, row.markers.ret)) == row.markers.ret:
                break
            draft.append(token)
            key = (*key[1:], token)
        return draft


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
        self.prompt_seconds, self.lookup = 0.0, NgramLookup(settings)

    def write(self, job: Job) -> list[Any]:
        """Each row's tokens. A waiting row takes the place of one that has finished."""
        rows, settings = job.rows(), self.settings
        waiting = deque(rows)
        active: list[Sequence] = []
        while waiting or active:
            while waiting and len(active) < settings.sequences:
                self._read_prompt(len(active), waiting[0])
                active.append(waiting.popleft())
            drafts = [self.lookup.draft(row) if settings.draft else [] for row in active]
            logits = self.next_logits(active, drafts)
            best, index = logits.argmax(-1).tolist(), 0
            for slot, (row, draft) in enumerate(zip(active, drafts, strict=True)):
                read = len(row.context) + len(draft)
                for step, guess in enumerate([*draft, None], index):
                    token = job.choose(row, best[step], logits[step])
                    if settings.draft:
                        self.lookup.learn(row.context, token)
                    row.append(token)
                    if token != guess or row.stop_reason:
                        break
                index += len(draft) + 1
                if row.cached < read:
                    llama_cpp.llama_memory_seq_rm(self.memory, slot, row.cached, -1)
            for slot in reversed(range(len(active))):
                if active[slot].stop_reason:
                    self._retire(slot, active)
            if not active and job.at_once == 1 and not job.warm:
                self.lookup.successors.clear()
        return [row.trace for row in rows]

    def next_logits(self, active: list[Sequence], drafts: list[list[int]]) -> np.ndarray:
        """`[rows and drafted tokens, vocabulary]`, from one batch of all unread tokens."""
        wanted = [len(draft) + 1 for draft in drafts]
        if sum([len(row.context) - row.cached for row in active]) + sum(wanted) > BATCH_TOKENS:
            for slot, row in enumerate(active):
                self._read_all_but_last(slot, row)
        pairs = enumerate(zip(active, drafts, strict=True))
        self._decode([(slot, row.cached, row.context[row.cached :] + draft) for slot, (row, draft) in pairs], wanted)
        logits = llama_cpp.llama_get_logits(self.context)
        values = (ctypes.c_float * (sum(wanted) * self.vocabulary)).from_address(ctypes.addressof(logits.contents))
        return np.frombuffer(memoryview(values), np.float32).reshape(-1, self.vocabulary)

    def _read_prompt(self, slot: int, row: Sequence) -> None:
        start = now()
        self._read_all_but_last(slot, row)
        llama_cpp.llama_synchronize(self.context)
        self.prompt_seconds += now() - start

    def _read_all_but_last(self, slot: int, row: Sequence) -> None:
        while piece := row.context[row.cached : -1][:BATCH_TOKENS]:
            self._decode([(slot, row.cached, piece)], [0])
            row.cached += len(piece)

    def _decode(self, reads: list[tuple[int, int, list[int]]], wanted: list[int]) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        lasts: list[int] = []
        for (slot, start, read), last in zip(reads, wanted, strict=True):
            for sequence_id in self.sequence_ids[len(tokens) : len(tokens) + len(read)]:
                sequence_id[0] = slot
            tokens += read
            positions += range(start, start + len(read))
            lasts += range(len(tokens) - last, len(tokens))
        count = self.batch.n_tokens = len(tokens)
        self.tokens[:count], self.positions[:count], self.wanted[:count] = tokens, positions, 0
        self.wanted[lasts] = 1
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
    params.n_ctx = -(-(length + settings.draft) // 256) * 256 * settings.sequences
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
        *(
            {"draft": draft, "ngram": ngram}
            for draft, ngram in ((3, 4), (6, 4), (6, 8), (12, 8), (3, 2), (3, 8), (16, 16))
        ),
        *batch_sizes[:2],
        {"threads": 1},
        {"keys": "bf16"},
        {"weights": "f16"},
        *batch_sizes[2:],
        {"weights": "bf16"},
        {"weights": "f32"},
        {"flash_attention": False},
        *([{"unified_cache": True}] if batch_sizes else []),
    ]


def tune(model: Any, folder: Path, job: Job, stretch: int, seconds: float) -> tuple[Settings, int]:
    """Changes one setting at a time and keeps what is quicker on a sample. Also returns how many were tried.

    The sample is stretches of that length, or whole rows for 0. Drafts need those, as they learn along the way.
    """

    def cost(settings: Settings) -> tuple[int, float]:
        """The stretches that came out wrong, and the seconds that the whole job would take."""
        rows = max(settings.sequences, min(job.at_once, 16), 3)
        trial = job.sample(rows, stretch) if stretch else job.some_rows(rows)
        with decoder(model, folder, settings, trial) as opened:
            start = now()
            same, count = trial.same(opened.write(trial))
            reading, writing = opened.prompt_seconds, now() - start - opened.prompt_seconds
        return (
            count - same if job.forced else 0,
            reading * job.prompt_tokens / trial.prompt_tokens + writing * job.tokens / trial.tokens,
        )

    # Rounding to 16 bits can change a trained model's choice, so such a model starts from the weights it has.
    weights = "bf16" if job.forced or model.dtype == torch.bfloat16 else "f32"
    sequences = min(job.at_once, 16 if model.device.type == "cpu" else 64)
    best = Settings(weights=weights, sequences=sequences, threads=torch.get_num_threads())
    costs = {best: cost(best)}
    deadline = now() + seconds
    before = None
    while before != best:  # One setting may pay only after another has changed.
        before = best
        for change in _changes(job):
            if (settings := replace(best, **change)) not in costs and now() < deadline:
                costs[settings] = cost(settings)
                best = min(costs, key=costs.__getitem__)
    return best, len(costs)


def time_llama(model: Any, job: Job, stretch: int, tuning_seconds: float) -> Timing:
    """Converting, loading and tuning are not timed."""
    with TemporaryDirectory() as folder:
        key = repr((model.config, job.prompts, job.at_once, stretch, tuning_seconds))
        if key not in _tuned:  # once for all the runs of a cell
            _tuned[key] = tune(model, Path(folder), job, stretch, tuning_seconds)
        settings, tried = _tuned[key]
        with decoder(model, Path(folder), settings, job) as opened:
            if job.warm:
                opened.write(job.warm)
            known = dict(opened.lookup.successors)

            def write() -> list[Any]:
                opened.lookup.successors = dict(known)  # A repeat must not draft from its own first run.
                return opened.write(job)

            seconds, written = timed(write)
    details = {**asdict(settings), "settings_tried": tried, "rows": len(written), "version": llama_cpp.__version__}
    return Timing(sum(map(len, written)) / seconds, details, job.same(written))
