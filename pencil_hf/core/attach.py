"""Puts the rule on one model, in place, and takes it off again. The model keeps its stock class."""

import gc
from functools import partial
from typing import Any

import transformers

from .architecture import context_limit, rule_holders, unwrap
from .forward import ForwardRule
from .generate import Decode, follows_rule, generate, plain_decode
from .internals import UPLOAD, keep_custom_entries
from .rule import Markers
from .saving import Writer, write_code, write_with_model
from .settings import forget_length, token_ids

METHODS = ("generate", "save_pretrained", UPLOAD, "init_continuous_batching", "add_model_tags")
# TRL's trainers, by the tag that each gives its model.
SCORE_ONLY_SURVIVORS = {
    "grpo": "GRPOTrainer",
    "rloo": "RLOOTrainer",
    "async-grpo": "AsyncGRPOTrainer",
    "distillation": "DistillationTrainer",
    "online-dpo": "OnlineDPOTrainer",
    "gkd": "GKDTrainer",
    "ppo": "PPOTrainer",
}


def attach(
    model: Any,
    decode: Decode = plain_decode,
    rule_class: type[ForwardRule] = ForwardRule,
    write: Writer = write_code,
) -> None:
    """Makes a model whose config has markers follow the rule in `forward` and `generate`, and save the code for it."""
    model = unwrap(model)
    markers = Markers.from_config(model.config)
    detach(model)
    rule = rule_class(model)
    model.pencil_hooks = [
        hook
        for module in rule_holders(model)
        for hook in (
            module.register_forward_pre_hook(rule.before, with_kwargs=True),
            module.register_forward_hook(rule.after, with_kwargs=True, always_call=True, prepend=True),
        )
    ]
    # A partial follows the model through deepcopy and pickle. A bound method would not.
    model.generate = partial(generate, model=model, decode=decode)
    model.init_continuous_batching = partial(_init_continuous_batching, model)
    model.add_model_tags = partial(_add_model_tags, model, (decode, rule_class))
    write_with_model(model, write)

    config = model.generation_config
    keep_custom_entries(config)
    config.pencil = getattr(config, "pencil", True)
    if markers.ret in (ends := token_ids(config.eos_token_id)):  # see saving.py
        ends.remove(markers.ret)
        config.eos_token_id = ends[0] if len(ends) == 1 else ends or None
    # A pipeline stops after 256 tokens unless the model names a length of its own.
    config.pencil_length = None if config.max_length else context_limit(model.config) or 2048
    config.max_length = config.max_length or config.pencil_length


def detach(model: Any) -> None:
    for hook in vars(model).pop("pencil_hooks", ()):
        hook.remove()
    for name in METHODS:
        vars(model).pop(name, None)
    forget_length(vars(model.generation_config))


def is_attached(model: Any) -> bool:
    return hasattr(unwrap(model), "pencil_hooks")


def _init_continuous_batching(model: Any, /, generation_config: Any = None, *args: Any, **kwargs: Any) -> Any:
    if follows_rule(model, generation_config):
        raise NotImplementedError(
            "generate_batch and transformers' continuous batching ignore the PENCIL rule. Use generate, or "
            "pencil_hf.Engine."
        )
    return type(model).init_continuous_batching(model, generation_config, *args, **kwargs)


def _add_model_tags(model: Any, classes: tuple[Any, Any], /, tags: Any) -> None:
    """This call is all that a TRL trainer tells its model of itself."""
    if not isinstance(tags, str) and "trl" in tags:
        if refused := [SCORE_ONLY_SURVIVORS[tag] for tag in tags if tag in SCORE_ONLY_SURVIVORS]:
            raise NotImplementedError(
                f"TRL's {refused[0]} would score only the tokens that survive PENCIL's rule, in contexts that never "
                "occurred. Use pencil_hf.PencilGRPOTrainer."
            )
        for reference in _reference_models(model):
            if getattr(reference.config, "pencil", None) != model.config.pencil:
                raise ValueError(
                    "The reference model lacks this model's PENCIL markers. Save the enabled model and load it from "
                    "there, or if the trainer takes one, pass ref_model=copy.deepcopy(model)."
                )
            attach(reference, *classes)
    type(model).add_model_tags(model, tags)


def _reference_models(model: Any) -> list[Any]:
    """TRL loads its reference model again from the path, as a stock one, and offers no hook on the way."""
    trainers = (vars(each) for each in gc.get_objects() if issubclass(type(each), transformers.Trainer))
    references = (each.get("ref_model") for each in trainers if unwrap(each.get("model")) is model)
    return [reference for reference in references if reference is not None and not is_attached(reference)]
