"""TRL's GRPO under the rule. The engine samples whole traces, and the model's `forward` scores every token of them."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, generation

from ..core.architecture import unwrap
from ..core.attach import is_attached
from ..core.rule import Markers
from ..core.sequence import SamplingParams, Sequence
from ..core.settings import read_settings
from ..engine.engine import Engine
from ..extras import needs_extra
from ..traces.chat import chat_prompt_ids
from .loading import attach_rule

with needs_extra("rl"):
    from trl import GRPOConfig, GRPOTrainer
    from trl.chat_template_utils import parse_response

COUNTS = ("peak_context", "generated_tokens", "reductions")
# These only take tokens away, and TRL can normalise over those that were left.
TRUNCATING = {TopKLogitsWarper, generation.TopPLogitsWarper, generation.MinPLogitsWarper}


class PencilGRPOTrainer(GRPOTrainer):
    """`GRPOTrainer`, with its arguments, for a model that erases. Every sampled token is trained on, erased or not.

    `model` has been through `enable_pencil`, or is the name or folder of such a model. Reward functions get what
    survives as `completions`, the whole trace as `completion_ids`, and the lists `peak_context`, `generated_tokens`,
    `reductions` and `stop_reason`. `max_completion_length` counts erased tokens too, and may pass the model's context.
    """

    _tag_names = ["trl", "pencil-grpo"]  # An enabled model refuses a trainer that is tagged "grpo".

    def __init__(self, model: Any, reward_funcs: Any = None, args: GRPOConfig | None = None, *rest: Any, **kwargs: Any):
        if args is not None and args.use_vllm:
            raise NotImplementedError("PencilGRPOTrainer does not support use_vllm: vLLM would not erase.")
        super().__init__(model, reward_funcs, args, *rest, **kwargs)
        for is_given, cause in (
            (self.rollout_func, "rollout_func: it samples the traces itself"),
            (self.tools, "tools: TRL would run the calls of erased thoughts"),
            (self.args.neftune_noise_alpha, "neftune_noise_alpha: tokens are sampled without that noise"),
        ):
            if is_given:
                raise NotImplementedError(f"PencilGRPOTrainer does not support {cause}.")
        if not is_attached(model := unwrap(self.model)):
            attach_rule(model)
            model.add_model_tags(self._tag_names)  # enables the reference model
        # A saved model lists [RETURN] among its end tokens, to stop whoever loads it without the rule.
        ret = Markers.from_config(model.config).ret
        self.eos_token_ids: list[int] = [end for end in self.eos_token_ids if end != ret]
        for each in filter(None, (self.model, self.ref_model)):
            _disable_dropout(each)
        self._sampling_params()  # refuses now, and not at the first step

    def _sampling_params(self) -> SamplingParams:
        """The distribution to sample from, which has to be one that TRL can score."""
        settings = {"generation_config": self.generation_config, "tokenizer": self._tokenizer}
        params, config = read_settings(unwrap(self.model), settings, width=0)
        kinds = set(map(type, params.processors)) - {TemperatureLogitsWarper}
        if not params.do_sample:
            cause = "do_sample=False"
        elif config.temperature != self.temperature:
            cause = "a temperature in generation_kwargs: set GRPOConfig.temperature"
        elif params.min_new_tokens:
            cause = "min_new_tokens or min_length"
        elif others := sorted(kind.__name__ for kind in kinds - TRUNCATING):
            cause = f"{' or '.join(others)}, which GRPOConfig or the model's generation_config asks for"
        elif kinds and TopKLogitsWarper not in kinds:
            cause = "top_p or min_p alone, as each token's candidates are kept: set GRPOConfig.top_k to limit them"
        else:
            # TRL's softmax includes an unmatched [RETURN], so the sampler's must.
            return replace(params, allow_unmatched_return=True, output_trace=True, output_scores=bool(kinds))
        raise NotImplementedError(f"Tokens cannot be scored under the distribution that sampled them with {cause}.")

    def _tokenize_prompts(self, prompts: list[Any]) -> Any:
        """A conversation gets the ids that fine-tuning and the server give it. They refuse images."""
        if isinstance(prompts[0], str):
            return super()._tokenize_prompts(prompts)
        return [chat_prompt_ids(self._tokenizer, prompt, **self.chat_template_kwargs) for prompt in prompts], None

    def _generate_single_turn(self, prompt_ids: list[list[int]], images: Any, num_generations: int) -> tuple[Any, ...]:
        """The traces, no log-probabilities, and under top-k each token's candidates."""
        if images is not None:  # from a column of their own
            raise NotImplementedError("PencilGRPOTrainer does not support images: the engine reads token ids only.")
        # A new engine each time, so that its cache is free during the backward pass.
        engine, params = Engine(self.model), self._sampling_params()
        engine.max_context -= 1  # Scoring reads the last token too.
        self._rollouts = [engine.add_request(prompt, params) for prompt in prompt_ids]
        candidates: dict[Sequence, list[list[int]]] = {rollout: [] for rollout in self._rollouts}
        while engine.has_unfinished_requests():
            for rollout, *_ in engine.step():
                if rollout.error:
                    raise rollout.error
                candidates[rollout] += [scores[0].isfinite().nonzero()[:, 0].tolist() for scores in rollout.scores]
                rollout.scores.clear()
        traces = [rollout.trace for rollout in self._rollouts]
        return traces, None, list(candidates.values()) if params.output_scores else None

    def _generate(self, prompts: list[Any]) -> tuple[Any, ...]:
        """Puts the answers and the counts where TRL takes the rewards' arguments from."""
        prompt_ids, traces, tool_mask, _, logprobs, candidates, _, images = super()._generate(prompts)
        answers = list(map(self._answer, prompts, self._rollouts, strict=True))
        fields = {name: [getattr(rollout, name) for rollout in self._rollouts] for name in (*COUNTS, "stop_reason")}
        for name in ("peak_context", "reductions"):
            self._log_metric(f"completions/mean_{name}", sum(fields[name]) / len(prompts))
        return prompt_ids, traces, tool_mask, answers, logprobs, candidates, fields, images

    def _answer(self, prompt: Any, rollout: Sequence) -> Any:
        context, given, call = rollout.context, rollout.given, rollout.markers.call
        # Without its markers, a thought that was cut short would read like an answer.
        is_cut_short = rollout.stop_reason != "end" and rollout.is_in_call
        ids = context[given : context.index(call) if is_cut_short else None]
        can_parse = any(getattr(self._tokenizer, name, None) for name in ("response_template", "response_schema"))
        if ids and can_parse and not isinstance(prompt, str):
            return [parse_response(self._tokenizer, ids, prefix=context[:given])]
        text = self._tokenizer.decode(ids, skip_special_tokens=True)
        return text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]

    def _get_per_token_logps_and_entropies(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        return super()._get_per_token_logps_and_entropies(partial(_score_right_padded, model), *args, **kwargs)


def _score_right_padded(model: Any, **inputs: Any) -> Any:
    """TRL pads prompts on the left, where a model with absolute positions or a recurrent state reads the padding."""
    mask = inputs["attention_mask"]
    rows = torch.arange(len(mask), device=mask.device)[:, None]
    columns = mask.argsort(dim=1, descending=True, stable=True)[:, : max(int(mask.sum(1).max()), 2)]
    output = model(**{name: each[rows, columns] if isinstance(each, Tensor) else each for name, each in inputs.items()})
    for name in {"log_probs", "entropy"} & output.keys():  # each has a value for every token but the first
        output[name] = output[name].new_zeros(mask.shape).scatter(1, columns[:, 1:], output[name])[:, 1:]
    return output


def _disable_dropout(model: torch.nn.Module) -> None:
    """The engine samples without it. TRL's own option misses the rates that layers keep as plain numbers."""
    for module in model.modules():
        for name, value in vars(module).items():
            is_rate = isinstance(module, torch.nn.Dropout) or any(word in name for word in ("drop", "jitter"))
            if is_rate and isinstance(value, float):
                setattr(module, name, 0.0)
