"""The model as the server presents it: turns a request into prompts and the engine's settings."""

import inspect
import json
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from ..bundled import load_model, model_source
from ..core.rule import Markers, reduce
from ..core.sequence import SamplingParams
from ..core.settings import read_settings
from ..hf.enable import enable_pencil
from ..traces.chat import chat_prompt_ids, end_of_turn_id
from ..traces.text import TextEncoder
from .limits import Limits
from .protocol import MAX_CHOICES, ApiError, ChatCompletion, Completion, Generation

# Reducing a prompt can take a pass over it for each marker.
MAX_MARKERS = 8192
# Below this, dividing by the temperature may overflow, and a sample is all but surely the greedy choice.
LEAST_TEMPERATURE = 1e-5


def load(source: str, *, weights: bool = True) -> tuple[Any, Any]:
    """A model that was saved with its markers, and its tokenizer. A remote engine needs no `weights`."""
    if weights:
        model = load_model(source)
    else:
        folder = model_source(source)
        with torch.device("meta"):
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        model.generation_config = GenerationConfig.from_pretrained(folder)
    Markers.from_config(model.config)  # enable_pencil would give any model untrained ones
    tokenizer = AutoTokenizer.from_pretrained(model.config.name_or_path, trust_remote_code=False)
    enable_pencil(model, tokenizer)
    return model, tokenizer


@dataclass(frozen=True)
class Plan:
    """What to run for a request. `prompts` has an entry for each choice."""

    prompts: list[list[int]]
    prompt_tokens: int
    params: SamplingParams
    stop: list[str]


class ServedModel:
    def __init__(self, name: str, model: Any, tokenizer: Any, max_context: float, limits: Limits) -> None:
        self.name, self.model, self.tokenizer, self.max_context = name, model, tokenizer, max_context
        self.max_tokens, self.text = limits.max_tokens, TextEncoder(tokenizer)
        self.end_of_turn = end_of_turn_id(tokenizer)
        # Requests that share their settings are sampled in one call.
        self._params = lru_cache(maxsize=64)(self._read_params)

    def plan(self, request: Completion | ChatCompletion) -> Plan:
        if request.model not in (None, self.name):
            raise ApiError(404, f"The model {request.model!r} is not served here; {self.name!r} is.", "model")
        if (budget := request.max_tokens or self.max_tokens) > self.max_tokens:
            raise ApiError(400, f"max_tokens is {budget:,}, and the limit is {self.max_tokens:,}.", "max_tokens")
        is_chat = isinstance(request, ChatCompletion)
        try:
            prompts = [self._chat(request)] if isinstance(request, ChatCompletion) else self._completion(request)
            for prompt in prompts:
                if not 0 < len(prompt) <= self.max_context:
                    raise ValueError(f"it has {len(prompt):,} tokens, and the model reads 1 to {self.max_context:,}")
            # Once, because each choice reads its prompt again, and searches it for each [RETURN] that is left.
            contexts = [reduce(prompt, self.text.markers) for prompt in prompts]
            _check_markers(request.n * sum(context.count(self.text.markers.ret) for context in contexts))
        except ValueError as error:
            raise ApiError(400, f"The prompt is refused: {error}.", "messages" if is_chat else "prompt") from None
        stop = self.model.generation_config.stop_strings if request.stop is None else request.stop
        return Plan(
            prompts=[context for context in contexts for _ in range(request.n)],
            prompt_tokens=sum(map(len, prompts)),
            params=replace(self._params(is_chat, **self._sampling(request)), max_new_tokens=budget),
            stop=[stop] if isinstance(stop, str) else list(stop or ()),
        )

    def _completion(self, request: Completion) -> list[list[int]]:
        if len(request.prompts) * request.n > MAX_CHOICES:
            raise ApiError(400, f"A request has at most {MAX_CHOICES} choices, over all its prompts.", "n")
        prompts = [self._encode(prompt) if isinstance(prompt, str) else prompt for prompt in request.prompts]
        _check_markers(sum(prompt.count(marker) for prompt in prompts for marker in self.text.markers))
        return prompts

    def _encode(self, text: str) -> list[int]:
        ids, start = self.text.stock(text, add_special_tokens=True), self.tokenizer.bos_token
        # A text that has its start token gets no second one.
        return ids[1:] if start and text.lstrip().startswith(start) and ids[1:2] == ids[:1] else ids

    def _chat(self, request: ChatCompletion) -> list[int]:
        if not self.tokenizer.chat_template:
            raise ApiError(400, "This model has no chat template. Use /v1/completions.", "messages")
        if (tools := request.offered_tools) and not getattr(self.tokenizer, "response_template", None):
            raise ApiError(400, "tools needs a tokenizer with a response_template, to find the calls by.", "tools")
        # Variables only: an argument such as chat_template would run a client's own program.
        functions = self.tokenizer.apply_chat_template, chat_prompt_ids
        arguments = {name for function in functions for name in inspect.signature(function).parameters}
        if taken := sorted((arguments | {"self", "conversations"}).intersection(request.chat_template_kwargs)):
            raise ApiError(400, f"chat_template_kwargs cannot set {taken[0]}.", "chat_template_kwargs")
        own = json.dumps([each for each in request.messages if each.get("role") == "assistant"], ensure_ascii=False)
        _check_markers(sum(map(own.count, {*self.text.spellings, "[CALL]", "[SEP]", "[RETURN]"})))
        try:
            return chat_prompt_ids(self.tokenizer, request.messages, tools, **request.chat_template_kwargs)
        except (TypeError, RecursionError) as error:
            raise ValueError(f"a message is malformed ({error})") from None

    def _sampling(self, request: Generation) -> dict[str, Any]:
        own = self.model.generation_config
        asked = request.model_dump(include={"temperature", "top_p", "min_p", "repetition_penalty"}, exclude_none=True)
        if not asked.get("temperature", bool(own.do_sample)) >= LEAST_TEMPERATURE:
            return {"do_sample": False, **{name: asked[name] for name in asked.keys() & {"repetition_penalty"}}}
        # Left alone, transformers would keep the 50 best tokens, which no client of this API expects.
        top_k = (own.top_k or 0) if request.top_k is None else max(request.top_k, 0)
        return {"do_sample": True, "top_k": top_k, **asked}

    def _read_params(self, is_chat: bool, **settings: Any) -> SamplingParams:
        ours = {"max_new_tokens": self.max_tokens, "max_time": None, "stop_strings": None}
        params = read_settings(self.model, settings | ours, 1)[0]
        if is_chat and self.end_of_turn is not None:
            return replace(params, eos_token_ids=params.eos_token_ids | {self.end_of_turn})
        return params


def _check_markers(count: int) -> None:
    if count > MAX_MARKERS:
        raise ValueError(f"it has {count:,} markers, and the limit is {MAX_MARKERS:,}")
