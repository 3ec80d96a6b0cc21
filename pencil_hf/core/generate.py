"""`model.generate` under the rule. On the Hub this file is `custom_generate/generate.py`."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

import torch
from transformers import GenerationMixin

from .architecture import context_limit, unwrap
from .forward import stock_forward
from .internals import for_batch_row
from .output import PencilOutput, collect, warn_of_unfinished
from .rule import Markers, Reduction
from .runner import SequentialRunner
from .sampler import choose, forbid, take
from .sequence import Sequence, new_sequence
from .settings import check_wrappers, read_settings, token_ids

STOCK_SIGNATURE = inspect.signature(GenerationMixin.generate)

# Runs sequences to their stops. Yields each token, and after a [RETURN] what it erased.
Decode = Callable[[Any, list[Sequence]], Iterator[int | Reduction]]


@torch.inference_mode()
def plain_decode(model: Any, sequences: list[Sequence]) -> Iterator[int | Reduction]:
    """One sequence after another, a token at a time. With pencil_hf, its engine takes the place of this loop."""
    check_wrappers(model)
    runner = SequentialRunner(model)
    for sequence in sequences:
        while not sequence.stop_reason:
            logits = runner.next_logits(sequence)
            scores = (logits := logits.to(torch.promote_types(logits.dtype, torch.float32))).clone()
            forbid(scores, [(sequence, [])])
            token = choose(sequence, scores, logits)
            reduction = take(sequence, token, runner.device)
            yield from (token, reduction) if reduction else (token,)
        runner.release(sequence)


def generate(*args: Any, model: Any, decode: Decode = plain_decode, **kwargs: Any) -> Any:
    """`model.generate`, which erases each finished thought: `C [CALL] T [SEP] A [RETURN]` becomes `C A`.

    Args:
        pencil (`bool`, *optional*, defaults to the generation config's, which is `True`):
            Apply the rule. With `False`, this is the stock `generate`.
        pencil_drafts (`bool`, *optional*, defaults to `True`):
            Speculative decoding, where pencil_hf runs the model. The tokens stay the same, sampled ones too.
        output_trace (`bool`, *optional*, defaults to `False`):
            With `return_dict_in_generate=True`, also return every generated token, erased or not.
        kwargs:
            The stock arguments. `max_new_tokens` counts erased tokens too, and defaults to two million.

    Returns:
        The prompt as given followed by the generated tokens that survive, or a `PencilOutput` with
        `return_dict_in_generate=True`.
    """
    pencil, arguments = kwargs.pop("pencil", None), _by_name(args, kwargs)
    if not (follows_rule(model, arguments.get("generation_config")) if pencil is None else pencil):
        with stock_forward():
            return _stock_generate(model)(*args, **_stock_length(model, arguments) | kwargs)
    streamer = arguments.pop("streamer", None)
    try:
        return _generate(unwrap(model), decode, arguments, streamer)
    finally:
        # Also after an error, or a thread that reads the streamer would wait for ever.
        if streamer is not None:
            streamer.end()


def follows_rule(model: Any, generation_config: Any) -> bool:
    """As the given generation config says, or else the model's; by default, if the model has markers."""
    choices = (getattr(config, "pencil", None) for config in (generation_config, model.generation_config, model.config))
    return bool(next((choice for choice in choices if choice is not None), False))


def _generate(model: Any, decode: Decode, arguments: dict[str, Any], streamer: Any) -> torch.Tensor | PencilOutput:
    input_ids, mask = _take_input_ids(model, arguments), arguments.pop("attention_mask", None)
    _take_cache(arguments)
    params, config = read_settings(model, arguments, input_ids.shape[1])
    if not config.return_dict_in_generate:
        if params.output_trace:
            raise ValueError("output_trace=True needs return_dict_in_generate=True.")
        params = replace(params, output_scores=False, output_logits=False)
    pad = [*token_ids(config.pad_token_id), *config.eos_token_id, Markers.from_config(model.config).ret][0]
    if mask is None:  # As in the stock `generate`, padding is known by its token unless that is an end token too.
        is_known = config.pad_token_id is not None and pad not in params.eos_token_ids
        mask = input_ids != pad if is_known else torch.ones_like(input_ids)
    if mask.shape != input_ids.shape:
        raise ValueError(f"attention_mask has shape {tuple(mask.shape)}, and input_ids {tuple(input_ids.shape)}.")
    samples = config.num_return_sequences
    if streamer is not None and len(input_ids) * samples > 1:
        raise NotImplementedError("PENCIL supports a streamer for one row only: rows move at their own pace.")

    rows, limit = [], context_limit(model.config) or inf
    for index, (ids, real) in enumerate(zip(input_ids.cpu(), mask.cpu().bool(), strict=True)):
        own = replace(params, processors=tuple(for_batch_row(processor, index) for processor in params.processors))
        try:
            rows += [new_sequence(model, ids[real].tolist(), own, limit) for _ in range(samples)]
        except ValueError as error:
            raise ValueError(f"Prompt {index}: {error}") from None
    # The first row has the caller's own objects, and the others copies made before any is used.
    for row in rows[1:]:
        _ = row.processors, row.criteria
    rows[0].processors, rows[0].criteria = list(rows[0].params.processors), list(params.criteria)

    if streamer is not None:
        streamer.put(torch.tensor([rows[0].context]))
    for step in decode(model, rows):
        if streamer is not None and not isinstance(step, Reduction):
            streamer.put(torch.tensor([step]))
        elif isinstance(step, Reduction) and hasattr(streamer, "erase"):
            streamer.erase(step.call, step.sep + 1)

    output = collect(input_ids.repeat_interleave(samples, 0), mask.repeat_interleave(samples, 0), rows, pad)
    if config.return_dict_in_generate:
        return output
    warn_of_unfinished(rows)
    return output.sequences


def _by_name(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """All arguments by keyword, without those that are `None` in the stock signature."""
    named = dict(STOCK_SIGNATURE.bind(None, *args, **kwargs).arguments)
    rest = named.pop("kwargs", {})
    return {name: value for name, value in named.items() if value is not None} | rest


def _stock_generate(model: Any) -> Any:
    # By name, because a model from the Hub runs its own copy of the core.
    mixins: list[Any] = [cls for cls in type(model).__mro__ if cls.__name__ == "PencilGenerationMixin"]
    return super(mixins[-1], model).generate if mixins else partial(type(model).generate, model)


def _stock_length(model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """The stock default of 20 new tokens, where the model's `max_length` is only the one that `attach` gave it."""
    config, given = model.generation_config, arguments.get("generation_config")
    is_given = arguments.get("max_length") or getattr(given, "max_length", None)
    if is_given or config.max_length != (getattr(config, "pencil_length", 0) or 0):
        return {}
    return {"max_length": None, "max_new_tokens": getattr(given, "max_new_tokens", None) or config.max_new_tokens or 20}


def _take_input_ids(model: Any, arguments: dict[str, Any]) -> torch.Tensor:
    given = [ids for name in ("inputs", "input_ids") if (ids := arguments.pop(name, None)) is not None]
    if len(given) > 1:
        raise ValueError("Pass either inputs or input_ids, not both.")
    if not given:
        if (start := read_settings(model, arguments, 1)[1].bos_token_id) is None:
            raise ValueError("There are no input_ids, and no bos_token_id to start from.")
        return torch.tensor([token_ids(start)], device=model.device)
    if (
        not isinstance(given[0], torch.Tensor)
        or given[0].ndim != 2
        or given[0].is_floating_point()
        or not len(given[0])
    ):
        raise ValueError('input_ids must be a 2D tensor of token ids, as tokenizer(..., return_tensors="pt") gives.')
    return given[0]


def _take_cache(arguments: dict[str, Any]) -> None:
    caches = [cache for name in ("cache", "past_key_values") if (cache := arguments.pop(name, None)) is not None]
    if any(type(cache).__name__ != "PencilCache" or cache.get_seq_length() for cache in caches):
        raise NotImplementedError("PENCIL does not support past_key_values or cache: continue from output.contexts.")
