"""The models and the traces that every contender is given."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from math import ceil, inf
from pathlib import Path
from random import Random
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, LlamaConfig, OPTConfig

from pencil_hf import bundled_model, chat_prompt_ids, enable_pencil
from pencil_hf.core.architecture import context_limit
from pencil_hf.core.rule import Markers, replay
from pencil_hf.core.sequence import SamplingParams, Sequence
from pencil_hf.experiments.problems import draw
from pencil_hf.tasks.setting import Setting

ADAPTER = Path(__file__).parents[2] / "models" / "long-thoughts"
GPT2 = {"n_positions": 4096, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
OPT = {"num_hidden_layers": 6, "hidden_size": 384, "num_attention_heads": 6, "ffn_dim": 1536}
SMOLLM2 = {
    **{"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30},
    **{"num_attention_heads": 9, "num_key_value_heads": 3, "max_position_embeddings": 8192, "rms_norm_eps": 1e-5},
    **{"rope_parameters": {"rope_type": "default", "rope_theta": 100_000.0}, "tie_word_embeddings": True},
}
# Speed does not depend on what weights have learned, so these shapes get random ones.
SHAPES: dict[str, tuple[Any, dict[str, Any]]] = {
    "0.8M": (GPT2Config, {**GPT2, "n_layer": 4, "n_embd": 128, "n_head": 4}),
    "10.6M": (GPT2Config, {**GPT2, "n_layer": 6, "n_embd": 384, "n_head": 6}),
    "10.6M-OPT": (OPTConfig, OPT),
    "135M": (LlamaConfig, SMOLLM2),
}


@dataclass(frozen=True)
class Bench:
    """What holds for all cells of a run.

    Attributes:
        trained: The folder of a trained SAT model, in place of the bundled one.
        whole: Write whole traces where a cell would take a stretch of each.
        tuning_seconds: When the search for llama.cpp's best settings is cut short, in each cell.
    """

    device: str = "cpu"
    trained: Path | None = None
    whole: bool = False
    tuning_seconds: float = inf

    def trained_tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.trained or bundled_model("sat"))

    def trained_model(self) -> tuple[Any, Setting]:
        model = AutoModelForCausalLM.from_pretrained(self.trained or bundled_model("sat"))
        enable_pencil(model, self.trained_tokenizer())
        return model.to(self.device), Setting.from_config(model.config)

    def fine_tuned_model(self, count: int) -> tuple[Any, list[list[int]]]:
        """SmolLM2 with the adapter of examples/long_thoughts.py, and prompts of problems that it never trained on."""
        from examples import long_thoughts

        model, tokenizer = long_thoughts.load(ADAPTER)
        rows = long_thoughts.problems(*long_thoughts.TESTS["long"])[:count]
        return model.to(self.device), [chat_prompt_ids(tokenizer, row["prompt"]) for row in rows]

    def random_model(self, shape: str, setting: Setting, dtype: torch.dtype) -> Any:
        tokenizer = setting.new_tokenizer()
        config_class, sizes = SHAPES[shape]
        ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id")}
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config_class(**{"vocab_size": len(tokenizer), **ids, **sizes}))
        model.loss_type = "ForCausalLM"
        model.generation_config.pad_token_id = tokenizer.pad_token_id
        enable_pencil(model, tokenizer)
        return model.to(self.device, dtype).eval()


@cache
def solved_problems(setting: Setting, size: int, count: int) -> tuple[list[list[int]], list[list[int]]]:
    """The prompts and the solver's traces of the first test problems from the paper's distribution."""
    rng, ids = Random(0), setting.new_tokenizer().get_vocab()
    problems = [draw(setting.problems, rng, size, varied=False, test=True) for _ in range(count)]
    prompts = [[ids[word] for word in setting.prompt(problem)] for problem in problems]
    return prompts, [[ids[word] for word in setting.completion(problem)] for problem in problems]


def describe(setting: Setting, size: int) -> str:
    problems = f"{size}x{size} puzzle" if setting.task == "puzzle" else f"{setting.task.upper()} n={size}"
    return f"{setting.style} {problems}"


def evenly[Item](items: list[Item], count: int) -> list[Item]:
    """The middle item of each of `count` equal parts, or all items if they are fewer."""
    count = min(count, len(items))
    return [items[(2 * part + 1) * len(items) // (2 * count)] for part in range(count)]


@dataclass(frozen=True)
class Job:
    """Prompts to continue, `at_once` in a call, until the end token or for as long as their traces.

    `traces` are the tokens that should come out. With `forced`, each is put in the place of the model's choice.
    With `warm`, one engine serves all the calls, after those of that job. Without, each call starts knowing nothing.
    """

    config: Any
    prompts: list[list[int]]
    traces: list[list[int]]
    at_once: int = 1
    forced: bool = True
    warm: Job | None = None

    @property
    def markers(self) -> Markers:
        return Markers.from_config(self.config)

    @property
    def tokens(self) -> int:
        return sum(map(len, self.traces))

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.prompts))

    def rows(self, max_context: int | None = None) -> list[Sequence]:
        """Fresh rows for a peer. They apply the rule, and tell how much of the cache is still valid."""
        ends, context = frozenset([self.config.eos_token_id]), max_context or context_limit(self.config) or 0
        rows = []
        for prompt, trace in zip(self.prompts, self.traces, strict=True):
            params = SamplingParams(len(trace), eos_token_ids=ends, output_trace=True)
            rows.append(row := Sequence(prompt, self.markers, params, context))
            row.expected = trace
        return rows

    def choose(self, row: Sequence, best: int, logits: Any) -> int:
        """A peer's next token, given its logits and the largest of them."""
        if self.forced:
            return row.expected[row.generated_tokens]
        if best == row.markers.ret and not row.closes:
            logits[best] = -torch.inf
            return int(logits.argmax())
        return best

    def same(self, written: list[Any]) -> tuple[int, int]:
        return sum(one == other for one, other in zip(written, self.traces, strict=True)), len(self.traces)

    def spans(self) -> Iterator[tuple[list[int], list[int]]]:
        """The reduced sequences: a context, and the tokens written after it, up to a `[RETURN]` or the end."""
        for prompt, trace in zip(self.prompts, self.traces, strict=True):
            context, start = prompt, 0
            for stop, token in enumerate(trace, 1):
                if token == self.markers.ret or stop == len(trace):
                    yield context, trace[start:stop]
                    context, start = replay(context, trace[start:stop], self.markers).context, stop

    def some_rows(self, count: int) -> Job:
        return self.these_rows(evenly(list(range(len(self.prompts))), count))

    def these_rows(self, rows: list[int]) -> Job:
        return replace(self, prompts=[self.prompts[row] for row in rows], traces=[self.traces[row] for row in rows])

    def middles(self, share: float) -> Job:
        """That share of each trace, from its middle on."""
        rest = self._stretches([(row, len(trace) // 2) for row, trace in enumerate(self.traces)], self.tokens)
        pairs = zip(rest.traces, self.traces, strict=True)
        return replace(rest, traces=[half[: ceil(share * len(whole))] for half, whole in pairs])

    def one_stretch_each(self, length: int) -> Job:
        """`length` tokens of each trace: of the first near its start, and so on to the last near its end."""
        rows = len(self.traces)
        spare = [max(len(trace) - length, 0) for trace in self.traces]
        return self._stretches([(row, spare[row] * (2 * row + 1) // (2 * rows)) for row in range(rows)], length)

    def sample(self, count: int, length: int) -> Job:
        """`count` stretches that start at evenly spread points of all the traces laid end to end."""
        points = [(row, start) for row, trace in enumerate(self.traces) for start in range(len(trace))]
        return self._stretches(evenly(points, count), length)

    def _stretches(self, points: list[tuple[int, int]], length: int) -> Job:
        """Each stretch has the then-live context as its prompt."""
        prompts = [replay(self.prompts[row], self.traces[row][:start], self.markers).context for row, start in points]
        traces = [self.traces[row][start : start + length] for row, start in points]
        return replace(self, prompts=prompts, traces=traces)
