"""How vLLM and llama-server are asked for a stretch of tokens, and about themselves."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from transformers import generation

from ...core.sequence import SamplingParams

# Called with a path, and a body unless it is a GET. Gives the reply's JSON.
Fetch = Callable[..., Awaitable[Any]]

# The processors that both engines have, in the order in which transformers applies them: attribute, and our name.
PROCESSORS = {
    generation.RepetitionPenaltyLogitsProcessor: ("penalty", "repetition_penalty"),
    generation.TemperatureLogitsWarper: ("temperature", "temperature"),
    generation.TopKLogitsWarper: ("top_k", "top_k"),
    generation.TopPLogitsWarper: ("top_p", "top_p"),
    generation.MinPLogitsWarper: ("min_p", "min_p"),
}


@dataclass(frozen=True)
class Sampling:
    """Every field is always sent, because each engine has defaults of its own."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @classmethod
    def of(cls, params: SamplingParams) -> Sampling:
        """Raises `NotImplementedError` for a setting that a remote engine would not follow."""
        kinds = list(map(type, params.processors))
        refused = [kind.__name__ for kind in kinds if kind not in PROCESSORS]
        refused += [name for name in ("min_new_tokens", "output_scores", "output_logits") if vars(params)[name] > 0]
        if refused or kinds != [kind for kind in PROCESSORS if kind in kinds]:
            raise NotImplementedError(f"A remote engine does not support {', '.join(refused) or 'these processors'}.")
        fields = {PROCESSORS[type(each)][1]: getattr(each, PROCESSORS[type(each)][0]) for each in params.processors}
        if not params.do_sample:
            return cls(repetition_penalty=fields.get("repetition_penalty", 1.0))
        if fields.get("min_p") and "top_p" in fields:
            raise NotImplementedError("A remote engine does not support min_p with top_p: engines differ in the order.")
        return cls(**{"temperature": 1.0, **fields})

    @property
    def truncates(self) -> bool:
        """Whether forbidding one token can change which others may be sampled."""
        return bool(self.top_k or self.top_p < 1 or self.min_p)


@dataclass(frozen=True)
class Stretch:
    """One request to an engine: go on from `context` until the marker `stop`, an end token or `max_tokens`."""

    context: list[int]
    max_tokens: int
    stop: int
    ends: frozenset[int] = frozenset()
    forbidden: int | None = None
    sampling: Sampling = Sampling()
    seed: int = 0
    slot: int = 0


class Api(ABC):
    """One server's API.

    Attributes:
        context: The most tokens in a prompt and its completion together.
        slots: How many runs it keeps cached at once, if that is fixed.
        vocab_size: If it tells.
    """

    context: int
    slots: int | None = None
    vocab_size: int | None = None

    def __init__(self, fetch: Fetch, tokenizer: Any) -> None:
        self.fetch, self.tokenizer = fetch, tokenizer

    @abstractmethod
    async def read_limits(self, card: dict[str, Any]) -> None:
        """`card` is the model's entry in /v1/models."""

    @abstractmethod
    async def complete(self, stretch: Stretch) -> list[int]:
        """The new tokens, with the one that stopped them."""

    @abstractmethod
    async def detokenize(self, tokens: list[int]) -> str: ...

    @abstractmethod
    async def stops_at(self, marker: int) -> bool: ...


class Vllm(Api):
    async def read_limits(self, card: dict[str, Any]) -> None:
        self.model, self.context = card["id"], card["max_model_len"]

    async def complete(self, stretch: Stretch) -> list[int]:
        body = {
            **vars(stretch.sampling),
            "model": self.model,
            "prompt": stretch.context,
            "max_tokens": stretch.max_tokens,
            "stop_token_ids": [stretch.stop, *stretch.ends],
            "ignore_eos": True,  # A saved model lists [RETURN] among its end tokens. Only ours count.
            "return_token_ids": True,
        }
        if stretch.sampling.temperature:
            body["seed"] = stretch.seed
        if stretch.forbidden is not None:
            body["logit_bias"] = {stretch.forbidden: -100}
        return (await self.fetch("/v1/completions", body))["choices"][0]["token_ids"]

    async def detokenize(self, tokens: list[int]) -> str:
        return (await self.fetch("/detokenize", {"model": self.model, "tokens": tokens}))["prompt"]

    async def stops_at(self, marker: int) -> bool:
        """vLLM stops at any id alike, so the one that the model writes first stands for the marker."""
        probe = Stretch([marker], 1, marker)
        (first,) = await self.complete(probe)
        return await self.complete(replace(probe, max_tokens=2, stop=first)) == [first]


class LlamaServer(Api):
    async def read_limits(self, card: dict[str, Any]) -> None:
        props = await self.fetch("/props")
        self.context, self.slots = props["default_generation_settings"]["n_ctx"], props["total_slots"]
        self.vocab_size = card["meta"]["n_vocab"]

    async def complete(self, stretch: Stretch, **overrides: Any) -> list[int]:
        # It stops at text, and has no text for a control token unless told to preserve it.
        sampling, stop = stretch.sampling, [self.tokenizer.convert_ids_to_tokens(stretch.stop)]
        body = {
            "prompt": stretch.context,
            "n_predict": stretch.max_tokens,
            "stop": stop,
            "preserved_tokens": stop,
            "logit_bias": [] if stretch.forbidden is None else [[stretch.forbidden, False]],
            "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
            **{name: getattr(sampling, name) for name in ("temperature", "top_k", "top_p", "min_p")},
            "repeat_penalty": sampling.repetition_penalty,
            "repeat_last_n": 0 if sampling.repetition_penalty == 1 else self.context,
            **{"presence_penalty": 0, "frequency_penalty": 0, "mirostat": 0, "dynatemp_range": 0, "ignore_eos": False},
            "seed": stretch.seed,
            "id_slot": stretch.slot,
            "cache_prompt": True,
            "n_cache_reuse": 0,  # It would shift an answer's stale keys into place.
            "return_tokens": True,
            "response_fields": ["tokens"],
        }
        return (await self.fetch("/completion", body | overrides))["tokens"]

    async def detokenize(self, tokens: list[int]) -> str:
        return (await self.fetch("/detokenize", {"tokens": tokens}))["content"]

    async def stops_at(self, marker: int) -> bool:
        return await self.complete(Stretch([marker], 2, marker), logit_bias=[[marker, 1e9]]) == [marker]


# By the owner that /v1/models gives.
APIS: dict[str, type[Api]] = {"vllm": Vllm, "llamacpp": LlamaServer}
