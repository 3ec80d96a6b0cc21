"""Reads the settings of `generate`. Each one either takes effect or is refused by name."""

import time
from math import inf
from typing import Any

import torch
from transformers import generation
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.integrations.fsdp import is_fsdp_managed_module

from .internals import build_processors, merge_generation_config
from .rule import DEFAULT_BUDGET, Markers
from .sequence import SamplingParams
from .stopping import StopStrings, for_one_row

# These read the scores alone, and not the context.
CONTEXT_FREE = {
    generation.EpsilonLogitsWarper,
    generation.EtaLogitsWarper,
    generation.InfNanRemoveLogitsProcessor,
    generation.LogitNormalization,
    generation.MinPLogitsWarper,
    generation.SuppressTokensLogitsProcessor,
    generation.TemperatureLogitsWarper,
    generation.TopKLogitsWarper,
    generation.TopPLogitsWarper,
    generation.TypicalLogitsWarper,
}
# These keep no state, so the same context gives the same scores again.
STATELESS = CONTEXT_FREE | {
    generation.NoBadWordsLogitsProcessor,
    generation.NoRepeatNGramLogitsProcessor,
    generation.RepetitionPenaltyLogitsProcessor,
    generation.SequenceBiasLogitsProcessor,
}

# The stock `generate` ignores these too. Seq2SeqTrainer passes its labels.
IGNORED = ("labels", "trust_remote_code")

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
    "the engine keeps its own cache, which it cuts back row by row": {
        "cache_implementation": "dynamic",
        "cache_config": None,
    },
    "a pass changes shape every time, and processes make different numbers of them": {
        "compile_config": None,
        "synced_gpus": False,
    },
}


def read_settings(model: Any, settings: dict[str, Any], width: int) -> tuple[SamplingParams, Any]:
    """Merges `settings` with the model's generation config as the stock `generate` does. Also returns that config.

    `width` is the prompt's, which `max_length` and `min_length` count.
    """
    markers, settings = Markers.from_config(model.config), dict(settings)
    given = settings.pop("generation_config", None)
    ours = {name: settings.pop(name) for name in ("pencil", "pencil_drafts", "output_trace") if name in settings}
    config, rest = merge_generation_config(model, given, settings)
    _refuse_inexact(config, rest)
    ours = vars(config) | ours

    # A max_length saved with a model describes its context, and the stock default of 20 fits no thought.
    asked = [settings, {} if given is None else dict(vars(given))]
    if "pencil_length" in asked[1] and given.max_length == model.generation_config.max_length:  # a pipeline's copy
        del asked[1]["max_length"]
    budget = _new_tokens("max", [*asked, {"max_new_tokens": config.max_new_tokens}], width, DEFAULT_BUDGET)
    if budget < 1:
        raise ValueError(f"max_new_tokens or max_length leaves no token to generate after a prompt of {width}.")
    # The stock minimum lengths would measure the live context. Ours counts generated tokens, as the budget does.
    least = _new_tokens("min", [*asked, vars(config)], width, 0)
    config.min_new_tokens = config.min_length = None
    # A saved model lists [RETURN] as an end token only to stop whoever loads it without the rule.
    ends = token_ids(config.eos_token_id)
    config.eos_token_id = ends if "eos_token_id" in settings else [end for end in ends if end != markers.ret]

    # By name, because a model from the Hub runs its own copy of the core.
    own = list(rest.pop("logits_processor", None) or ())
    guards = [each for each in own if type(each).__name__ == "PencilLogitsProcessor"]
    own = [each for each in own if each not in guards]
    processors = build_processors(model, config, own, rest.pop("prefix_allowed_tokens_fn", None))
    criteria = [for_one_row(criterion, markers) for criterion in rest.pop("stopping_criteria", None) or ()]
    tokenizer = rest.pop("tokenizer", None)
    if config.stop_strings:
        if tokenizer is None:
            raise ValueError("stop_strings needs the tokenizer: generate(..., tokenizer=tokenizer).")
        criteria.append(StopStrings(tokenizer, config.stop_strings))
    if unused := [name for name, value in rest.items() if value is not None and name not in IGNORED]:
        raise ValueError(f"PENCIL does not support {', '.join(unused)}: the model gets token ids only.")

    params = SamplingParams(
        max_new_tokens=budget,
        min_new_tokens=least,
        eos_token_ids=frozenset(config.eos_token_id),
        do_sample=bool(config.do_sample),
        processors=tuple(processors),
        criteria=tuple(criteria),
        allow_unmatched_return=any(guard.allow_unmatched_return for guard in guards),
        stop_loops=not config.do_sample and STATELESS.issuperset(map(type, processors)),
        deadline=inf if config.max_time is None else time.monotonic() + config.max_time,
        speculate=ours.get("pencil_drafts", True),
        output_trace=bool(ours.get("output_trace")),
        output_scores=bool(config.output_scores),
        output_logits=bool(config.output_logits),
    )
    return params, config


def token_ids(setting: Any) -> list[int]:
    """A setting such as `eos_token_id`, which may be none, one id, a list or a tensor."""
    return [] if setting is None else torch.as_tensor(setting, dtype=torch.long).flatten().tolist()


def check_wrappers(model: Any) -> None:
    """Raises `NotImplementedError` for sharded weights, and for PEFT methods that act on whole sequences."""
    is_sharded = is_fsdp_managed_module(model) or is_deepspeed_zero3_enabled()
    if is_sharded and torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
        raise NotImplementedError("PENCIL cannot generate under FSDP or ZeRO-3: processes would wait for each other.")
    wrapper = getattr(getattr(model, "prepare_inputs_for_generation", None), "__self__", None)
    if getattr(getattr(wrapper, "active_peft_config", None), "is_prompt_learning", False):
        raise NotImplementedError("PENCIL cannot generate with prompt tuning or prefix tuning.")
    # PEFT hands these to its layers through hooks, with one entry for each row of the caller's batch.
    hooks = (hook for module in model.modules() for hook in module._forward_pre_hooks.values())
    if any({"adapter_names", "alora_offsets"} & set(getattr(hook, "keywords", ())) for hook in hooks):
        raise NotImplementedError("PENCIL cannot generate with adapter_names or activated LoRA.")


def forget_length(config: dict[str, Any]) -> None:
    """Takes out the `max_length` that `attach` put in a generation config for the sake of pipelines."""
    if (length := config.pop("pencil_length", None)) and config.get("max_length") == length:
        config["max_length"] = None


def _new_tokens(bound: str, sources: list[dict[str, Any]], width: int, default: int) -> int:
    """`max_new_tokens` or `min_new_tokens`, from the first source that gives it or the length that implies it."""
    for source in sources:
        if (count := source.get(f"{bound}_new_tokens")) is not None:
            return count
        if (length := source.get(f"{bound}_length")) is not None:
            return length - width
    return default


def _refuse_inexact(config: Any, rest: dict[str, Any]) -> None:
    for cause, neutrals in REFUSED.items():
        for name, neutral in neutrals.items():
            value = rest.pop(name, getattr(config, name, None))
            if value is not None and (neutral is None or value != neutral):
                raise NotImplementedError(f"PENCIL does not support {name}: {cause}.")
