"""Reads the arguments of `generate`. Each one either takes effect or is refused by name."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationMixin, LogitsProcessorList, MaxTimeCriteria, StopStringCriteria

from .cache import PencilCache
from .choosing import Policy
from .logits import PencilLogitsProcessor
from .row import Limits
from .rule import Markers
from .support import context_limit

DEFAULT_BUDGET = 1_000_000

# Why an argument is refused, and for each one the value at which it asks for nothing.
REFUSED: dict[str, dict[str, Any]] = {
    "only greedy search and sampling follow the rule": {
        "num_beams": 1,
        "num_beam_groups": 1,
        "constraints": None,
        "force_words_ids": None,
        "penalty_alpha": 0,
        "dola_layers": None,
        "custom_generate": None,
    },
    "drafts come from the run's own history (see pencil_drafts)": {
        "assistant_model": None,
        "assistant_tokenizer": None,
        "assistant_early_exit": None,
        "prompt_lookup_num_tokens": None,
        "use_mtp": False,
    },
    "it counts on a sequence that only grows": {
        "forced_bos_token_id": None,
        "forced_eos_token_id": None,
        "begin_suppress_tokens": None,
        "exponential_decay_length_penalty": None,
        "watermarking_config": None,
        "guidance_scale": 1,
        "negative_prompt_ids": None,
        "negative_prompt_attention_mask": None,
        "encoder_repetition_penalty": 1,
        "encoder_no_repeat_ngram_size": 0,
    },
    "the rule reads the prompt's token ids as given, and sets positions itself": {
        "inputs_embeds": None,
        "position_ids": None,
        "token_healing": False,
    },
    "a pass holds drafts and answers read again, which belong to no step": {
        "output_attentions": False,
        "output_hidden_states": False,
    },
    "the cache must be cut back row by row, which PencilCache does": {
        "cache_implementation": "dynamic",
        "cache_config": None,
    },
    "a pass changes shape every time, and processes make different numbers of them": {
        "compile_config": None,
        "synced_gpus": False,
    },
}


@dataclass
class Request:
    """A checked call of `generate`. `prompts` are the rows of `input_ids` without their padding."""

    input_ids: torch.Tensor
    prompts: list[list[int]]
    markers: Markers
    limits: Limits
    policy: Policy
    cache: PencilCache | None
    pad_token_id: int
    return_dict: bool


def name_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments by keyword, without those that are `None` in the stock signature."""
    named = dict(inspect.signature(GenerationMixin.generate).bind(None, *args, **kwargs).arguments)
    del named["self"]
    rest = named.pop("kwargs", {})
    return {name: value for name, value in named.items() if value is not None} | rest


def read_request(model: Any, arguments: dict[str, Any]) -> Request:
    """Merges `arguments` with the model's generation config as the stock `generate` does, and checks them."""
    markers = Markers.from_config(model.config)
    arguments = dict(arguments)
    given_config = arguments.pop("generation_config", None)
    # A max_length saved with a model describes its context, and the stock default of 20 fits no thought.
    max_length = arguments.get("max_length") or getattr(given_config, "max_length", None)
    config, rest = model._prepare_generation_config(given_config, **arguments)
    _refuse_inexact(config, rest)

    input_ids, prompts = _read_prompts(model, config, rest)
    width = input_ids.shape[1]
    budget = config.max_new_tokens
    if budget is None:
        budget = max_length - width if max_length else DEFAULT_BUDGET
    if budget < 1:
        raise ValueError(f"max_new_tokens or max_length leaves no token to generate after a prompt of {width}.")
    limit = context_limit(model.config) or width + budget
    for index, prompt in enumerate(prompts):
        if not 0 < len(prompt) <= limit:
            raise ValueError(f"Prompt {index} has {len(prompt)} tokens, and this model reads 1 to {limit}.")

    ends = [] if config._eos_token_tensor is None else config._eos_token_tensor.tolist()
    policy = _read_policy(model, config, rest, markers, width)
    if policy.streamer is not None and len(prompts) * policy.rows_per_prompt > 1:
        raise NotImplementedError("pencil=True supports a streamer for one row only: rows move at their own pace.")
    caches = [cache for name in ("cache", "past_key_values") if (cache := rest.pop(name, None)) is not None]
    if any(type(cache).__name__ != "PencilCache" or cache.get_seq_length() for cache in caches):
        raise NotImplementedError(
            "pencil=True does not support past_key_values or cache, but for an empty PencilCache."
        )
    _refuse_leftovers(rest)
    return Request(
        input_ids=input_ids,
        prompts=prompts,
        markers=markers,
        limits=Limits(frozenset(ends), budget, limit),
        policy=policy,
        cache=caches[0] if caches else None,
        pad_token_id=markers.ret if config._pad_token_tensor is None else int(config._pad_token_tensor),
        return_dict=bool(config.return_dict_in_generate),
    )


def _refuse_inexact(config: Any, rest: dict[str, Any]) -> None:
    for cause, neutrals in REFUSED.items():
        for name, neutral in neutrals.items():
            value = rest.pop(name, getattr(config, name, None))
            if value is not None and (neutral is None or value != neutral):
                raise NotImplementedError(f"pencil=True does not support {name}: {cause}.")


def _refuse_leftovers(rest: dict[str, Any]) -> None:
    rest.pop("trust_remote_code", None)
    if unused := [name for name, value in rest.items() if value is not None]:
        raise ValueError(f"pencil=True does not support {', '.join(unused)}: the model gets token ids only.")


def _read_prompts(model: Any, config: Any, rest: dict[str, Any]) -> tuple[torch.Tensor, list[list[int]]]:
    given = [ids for name in ("inputs", "input_ids") if (ids := rest.pop(name, None)) is not None]
    if len(given) > 1:
        raise ValueError("Pass either inputs or input_ids, not both.")
    if not given and config.bos_token_id is None:
        raise ValueError("There are no input_ids, and no bos_token_id to start from.")
    input_ids = given[0] if given else torch.tensor([[config.bos_token_id]], device=model.device)
    if not isinstance(input_ids, torch.Tensor) or input_ids.ndim != 2 or input_ids.is_floating_point():
        raise ValueError('input_ids must be a 2D tensor of token ids, as tokenizer(..., return_tensors="pt") gives.')

    mask = rest.pop("attention_mask", None)
    model._prepare_special_tokens(config, mask is not None or len(input_ids) == 1, device=input_ids.device)
    if mask is None:
        mask = model._prepare_attention_mask_for_generation(input_ids, config, {})
    if mask.shape != input_ids.shape:
        raise ValueError(f"attention_mask has shape {tuple(mask.shape)}, and input_ids {tuple(input_ids.shape)}.")
    return input_ids, [ids[real].tolist() for ids, real in zip(input_ids.cpu(), mask.cpu().bool(), strict=True)]


def _read_policy(model: Any, config: Any, rest: dict[str, Any], markers: Markers, width: int) -> Policy:
    # The stock minimum lengths would measure the live context. Ours counts generated tokens, as the budget does.
    min_new_tokens = config.min_new_tokens or (config.min_length or 0) - width
    config.min_new_tokens = config.min_length = None

    # By name, because a model from the Hub runs its own copy of these classes.
    given = list(rest.pop("logits_processor", ()))
    guards = [each for each in given if type(each).__name__ == "PencilLogitsProcessor"]
    processors = model._get_logits_processor(
        generation_config=config,
        input_ids_seq_length=width,
        prefix_allowed_tokens_fn=rest.pop("prefix_allowed_tokens_fn", None),
        logits_processor=LogitsProcessorList(each for each in given if each not in guards),
        device=model.device,
    )

    criteria = list(rest.pop("stopping_criteria", ()))
    tokenizer = rest.pop("tokenizer", None)
    if config.max_time is not None:
        criteria.append(MaxTimeCriteria(config.max_time))
    if config.stop_strings is not None:
        if tokenizer is None:
            raise ValueError("stop_strings needs the tokenizer: generate(..., tokenizer=tokenizer).")
        criteria.append(StopStringCriteria(tokenizer, config.stop_strings))

    return Policy(
        guard=guards[0] if guards else PencilLogitsProcessor(markers),
        sample=bool(config.do_sample),
        processors=list(processors),
        criteria=criteria,
        min_new_tokens=min_new_tokens,
        rows_per_prompt=config.num_return_sequences,
        keep_scores=bool(config.output_scores and config.return_dict_in_generate),
        keep_logits=bool(config.output_logits and config.return_dict_in_generate),
        streamer=rest.pop("streamer", None),
    )
