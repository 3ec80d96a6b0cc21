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
from pencil_hf.core.stopping import shared_length
from pencil_hf.serving.conversion import write_gguf

from .timing import Timing, now, timed
from .workloads import Job

BATCH_TOKENS = 2048
WORTH_COPYING = 16
# The values to try for each setting, and the settings that matter most first.
LADDERS: dict[str, Any] = {
    "draft": (0, 2, 3, 5, 8, 12, 16, 24),
    "sequences": (1, 2, 4, 8, 16, 32, 64),
    "ngram": (2, 3, 4, 8, 12, 16, 24),
    "flash_attention": (False, True),
    "threads": (),  # as the machine has them
    "weights": ("bf16", "f16", "f32"),
    "keys": ("bf16", "f16"),
    "unified_cache": (False, True),
}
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

    def study(self, row: Sequence, tokens: list[int]) -> None:
        """Learns as if `row` had just written `tokens`."""
        self.draft(row)
        for token in tokens:
            self.learn(row.context, token)
            row.append(token)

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

    def __init__(self, context: Any, settings: Settings, vocabulary: int, max_context: int) -> None:
        self.context, self.settings, self.vocabulary, self.max_context = context, settings, vocabulary, max_context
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
        rows, settings = job.rows(self.max_context), self.settings
        waiting = deque(rows)
        active: list[Sequence] = []
        while waiting or active:
            while waiting and len(active) < settings.sequences:
                self._read_prompt(active, waiting[0])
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

    def _read_prompt(self, active: list[Sequence], row: Sequence) -> None:
        """Into the next free place. What it shares with the row before is copied, as our engine does."""
        start, slot = now(), len(active)
        shared = shared_length(active[-1].context[: active[-1].cached], row.context[:-1]) if active else 0
        if shared >= WORTH_COPYING:
            llama_cpp.llama_memory_seq_cp(self.memory, slot - 1, slot, -1, -1)
            llama_cpp.llama_memory_seq_rm(self.memory, slot, shared, -1)
            row.cached = shared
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
    # A trained model may stray from the expected trace.
    length = peak if job.forced else min(2 * peak, model.config.max_position_embeddings)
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
        opened = Decoder(context, settings, model.config.vocab_size, length)
        stack.callback(llama_cpp.llama_batch_free, opened.batch)
        yield opened


def _starts(model: Any, most_sequences: int) -> list[Settings]:
    """Drafts make a batch ragged, which llama.cpp splits. So no single change leads from one of these to another."""
    wide, few = (max(count for count in LADDERS["sequences"] if count <= min(most_sequences, n)) for n in (16, 4))
    alone = Settings(weights="bf16" if model.dtype == torch.bfloat16 else "f16", draft=3, ngram=8)
    threaded = replace(alone, threads=torch.get_num_threads(), flash_attention=True)
    if most_sequences == 1:
        return [alone, threaded]
    together = replace(threaded, sequences=wide)
    return [alone, replace(threaded, sequences=few, unified_cache=True), together, replace(together, draft=0)]


def _neighbours(settings: Settings, name: str, most_sequences: int) -> list[Settings]:
    """The settings with one field moved by up to two steps, the nearest first."""
    ladder = {
        **LADDERS,
        "sequences": [count for count in LADDERS["sequences"] if count <= most_sequences],
        "threads": sorted({1, max(torch.get_num_threads() // 2, 1), torch.get_num_threads()}),
    }[name]
    if (name == "ngram" and not settings.draft) or (name == "unified_cache" and settings.sequences == 1):
        return []
    place = ladder.index(getattr(settings, name))
    steps = (place + step for step in (1, -1, 2, -2))
    return [replace(settings, **{name: ladder[step]}) for step in steps if 0 <= step < len(ladder)]


class Trial:
    """The job in small: a like share of each row, from its middle. The drafts know what they would by then."""

    def __init__(self, job: Job, tokens: int) -> None:
        self.job = job if job.at_once > 1 else job.some_rows(4)
        self.stretches = self.job.middles(tokens / self.job.tokens)
        rows = list(range(len(self.job.prompts)))
        # Rows that are written together, or one after another by a warm engine, learn from each other.
        self.groups = [rows] if job.at_once > 1 or job.warm else [[row] for row in rows]
        self.tables: dict[tuple[int, int], dict[tuple[int, ...], int]] = {}

    def seconds(self, opened: Decoder) -> float:
        """How long the whole rows would take."""
        total, written, job = 0.0, 0, self.job
        for group in self.groups:
            opened.lookup.successors = dict(self._table(opened.settings, group))
            start = now()
            written += sum(map(len, opened.write(self.stretches.these_rows(group))))
            total += now() - start
        reading = opened.prompt_seconds
        return reading * job.prompt_tokens / self.stretches.prompt_tokens + (total - reading) * job.tokens / written

    def _table(self, settings: Settings, group: list[int]) -> dict[tuple[int, ...], int]:
        if (key := (settings.ngram, group[0])) not in self.tables:
            lookup = NgramLookup(settings)
            for row in self.job.warm.rows() if self.job.warm else ():
                lookup.study(row, row.expected)
            for row in self.job.these_rows(group).rows():
                lookup.study(row, row.expected[: len(row.expected) // 2])
            self.tables[key] = lookup.successors
        return self.tables[key]


def tune(model: Any, folder: Path, job: Job, tokens: int, seconds: float) -> tuple[Settings, dict[str, Any]]:
    """Changes one setting at a time, for as long as any change is quicker on a trial of about that many tokens."""
    trial, most = Trial(job, tokens), min(job.at_once, len(job.prompts))

    def cost(settings: Settings) -> float:
        with decoder(model, folder, settings, trial.stretches) as opened:
            return trial.seconds(opened)

    costs = {settings: cost(settings) for settings in _starts(model, most)}
    best, deadline, before = min(costs, key=costs.__getitem__), now() + seconds, None
    while before != best:  # One setting may pay only after another has changed.
        before = best
        for name in LADDERS:
            for settings in [each for each in _neighbours(best, name, most) if each not in costs]:
                if now() > deadline:
                    return best, {"settings_tried": len(costs), "is_tuned": False}
                costs[settings] = cost(settings)
                best = min(costs, key=costs.__getitem__)
    return best, {"settings_tried": len(costs), "is_tuned": True}


def time_llama(model: Any, job: Job, trial_tokens: int, tuning_seconds: float) -> Timing:
    """Converting, loading and tuning are not timed."""
    with TemporaryDirectory() as folder:
        key = repr((model.config, job.prompts, job.at_once, job.tokens, tuning_seconds))
        if key not in _tuned:  # once for all the runs of a cell
            _tuned[key] = tune(model, Path(folder), job, trial_tokens, tuning_seconds)
        settings, search = _tuned[key]
        with decoder(model, Path(folder), settings, job) as opened:
            if job.warm:
                opened.write(job.warm)
            known = dict(opened.lookup.successors)

            def write() -> list[Any]:
                opened.lookup.successors = dict(known)  # A repeat must not draft from its own first run.
                return opened.write(job)

            seconds, written = timed(write)
    details = {**asdict(settings), **search, "rows": len(written), "version": llama_cpp.__version__}
    return Timing(sum(map(len, written)) / seconds, details, job.same(written))
