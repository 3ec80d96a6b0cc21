"""The one entry to generation. On the Hub this file is `custom_generate/generate.py`."""

from functools import partial
from typing import Any

import torch

from .arguments import name_arguments, read_request
from .cache import PencilCache
from .choosing import BulkChooser, StepwiseChooser
from .drafts import Drafter
from .flat import FlatPasses, runs_flat
from .loop import decode
from .output import PencilOutput, by_step, join_sequences, warn_of_unfinished
from .padded import PaddedPasses
from .row import Row
from .support import check_architecture, check_wrappers


def generate(*args: Any, model: Any = None, pencil: bool = False, **kwargs: Any) -> Any:
    """`model.generate`, which with `pencil=True` erases each finished thought: `C [CALL] T [SEP] A [RETURN]` -> `C A`.

    Call it as `generate(model, ...)`, or with `model` as a keyword, as transformers does.

    Args:
        pencil (`bool`, *optional*, defaults to `False`):
            Apply the rule. Without it, this is the stock `generate`.
        pencil_drafts (`bool`, *optional*, defaults to `True`):
            Check guessed continuations in the same pass. Greedy tokens and the distribution of samples stay the same.
        output_trace (`bool`, *optional*, defaults to `False`):
            With `return_dict_in_generate=True`, also return every generated token, erased or not.
        kwargs:
            The stock arguments. `max_new_tokens` counts erased tokens too, and defaults to a million.

    Returns:
        The prompt as given followed by the generated tokens that survive, or a `PencilOutput` with
        `return_dict_in_generate=True`.
    """
    if model is None:
        model, args = args[0], args[1:]
    if not pencil:
        return _stock_generate(model)(*args, **kwargs)
    arguments = name_arguments(args, kwargs)
    try:
        return _generate_with_rule(model, arguments)
    finally:
        # Also after an error, or a thread that reads the streamer would wait for ever.
        if "streamer" in arguments:
            arguments["streamer"].end()


def _stock_generate(model: Any) -> Any:
    # By name, because a model from the Hub runs its own copy of this module.
    mixins: list[Any] = [cls for cls in type(model).__mro__ if cls.__name__ == "PencilGenerationMixin"]
    return super(mixins[-1], model).generate if mixins else partial(type(model).generate, model)


def _generate_with_rule(model: Any, arguments: dict[str, Any]) -> torch.Tensor | PencilOutput:
    check_architecture(model.config)
    check_wrappers(model)
    use_drafts, keep_trace = arguments.pop("pencil_drafts", True), arguments.pop("output_trace", False)
    request = read_request(model, arguments)
    policy, markers, limits = request.policy, request.markers, request.limits
    if keep_trace and not request.return_dict:
        raise ValueError("output_trace=True needs return_dict_in_generate=True.")

    input_ids = request.input_ids.repeat_interleave(policy.rows_per_prompt, dim=0)
    prompts = [prompt for prompt in request.prompts for _ in range(policy.rows_per_prompt)]
    rows = [Row(index, prompt, markers, limits, keep_trace) for index, prompt in enumerate(prompts)]
    passes: FlatPasses | PaddedPasses
    if request.cache is None and runs_flat(model):
        passes = FlatPasses(model, PencilCache())
    else:
        passes = PaddedPasses(model, PencilCache() if request.cache is None else request.cache)
    chooser = StepwiseChooser(policy) if policy.is_stepwise else BulkChooser(policy)
    drafter = Drafter(limits.ends | {markers.ret}) if use_drafts else None
    if policy.streamer is not None:
        policy.streamer.put(torch.tensor(prompts))
    with passes.running():
        decode(rows, passes, chooser, drafter)

    sequences = join_sequences(input_ids, rows, request.pad_token_id)
    if not request.return_dict:
        warn_of_unfinished(rows)
        return sequences
    watches = list(chooser.watches.values()) if isinstance(chooser, StepwiseChooser) else []
    return PencilOutput(
        sequences=sequences,
        generated_tokens=[row.generated for row in rows],
        peak_context=[row.peak_context for row in rows],
        reductions=[row.reductions for row in rows],
        stop_reasons=[str(row.stop_reason) for row in rows],
        traces=[row.trace or [] for row in rows] if keep_trace else None,
        scores=by_step([watch.scores for watch in watches]),
        logits=by_step([watch.logits for watch in watches]),
    )
