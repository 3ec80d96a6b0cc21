"""The rule in `forward`: each position's output is that of its reduced context.

Two hooks do it, below the LM head, so that every loss and fused head sees states in the input's own shape. The first
lays the batch out anew, and the second gathers the states back.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from .architecture import context_limit, forward_parameters, reset_rope, rope_length, rule_holders
from .rule import Markers, follow

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
# They describe the batch as it was given.
LAYOUT_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "cache_position")
TOKEN_ARGUMENTS = ("input_ids", "inputs_embeds", "token_type_ids", "mm_token_type_ids", "per_layer_inputs")
HEAD_ARGUMENTS = ("labels", "shift_labels", "num_items_in_batch", "logits_to_keep")


class Span(NamedTuple):
    """One sequence of a batch: its tokens, their flat indices in the batch, and the position of the first."""

    tokens: list[int]
    places: np.ndarray
    first_position: int = 0


class Row(NamedTuple):
    """What the model reads. The first two have an entry for each of its tokens, the others for tokens of the input."""

    sources: np.ndarray  # where the token stands in the input
    positions: np.ndarray
    places: np.ndarray  # the token's own place in the input
    states: np.ndarray  # the token of the row whose state predicts what follows it


@dataclass
class Layout:
    """How to undo the packing of one call."""

    given: dict[str, Any]  # the call's own arguments
    shape: torch.Size  # [batch, length] as given
    positions: Tensor  # [rows, tokens] as packed
    index: Tensor  # for each place of the input, flat, the packed token whose state it gets


class _Thread(threading.local):
    def __init__(self) -> None:
        self.is_stock = False
        self.layouts: dict[int, Layout] = {}


_thread = _Thread()


@contextmanager
def stock_forward() -> Iterator[None]:
    """Turns the hooks off, in this thread."""
    before, _thread.is_stock = _thread.is_stock, True
    try:
        yield
    finally:
        _thread.is_stock = before


class ForwardRule:
    """The hooks. They give the model one row for each reduced sequence, which suits any architecture."""

    def __init__(self, model: Any) -> None:
        self.markers = Markers.from_config(model.config)
        # A multimodal body has seen the ids by the time that its decoder gets the embeddings.
        self.inner_classes = [
            type(each) for each in rule_holders(model) if getattr(each, "config", model.config) is not model.config
        ]

    def before(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _thread.is_stock:
            return None
        _thread.layouts.pop(id(module), None)
        given = dict(zip(forward_parameters(module), args, strict=False), **kwargs)
        mask = given.get("attention_mask")
        mask = next(iter(mask.values())) if isinstance(mask, dict) else mask
        cache = next((given[name] for name in CACHE_NAMES if given.get(name) is not None), None)
        if hasattr(mask, "follows_rule") or (cache is not None and not (module.training and torch.is_grad_enabled())):
            return None
        return self._pack(module, given, mask, cache, self.arrangement(module))

    def arrangement(self, module: Any) -> Callable[[Any, list[Span], torch.device], tuple[list[Row], Any]]:
        """A function that gives the rows that the model is to read, and their `attention_mask`."""
        return self._reduced_rows

    def separates(self, module: Any) -> bool:
        """Whether the stock model is known to keep apart the sequences of a row by their positions."""
        return False

    @torch.compiler.disable
    def _pack(self, module: Any, given: dict[str, Any], mask: Any, cache: Any, arrange: Any) -> Any:
        ids, positions = self._token_ids(module, given), given.get("position_ids")
        positions = positions[0] if positions is not None and positions.ndim == 3 else positions  # the text's, of mRoPE
        restarts = positions is not None and positions.ndim == 2 and bool((positions[:, 1:] == 0).any())
        if ids is None or not (restarts or self.markers.ret in ids):
            return None
        is_padding_mask = mask is not None and mask.shape == ids.shape
        spans = _spans(ids.view(-1, ids.shape[-1]), mask if is_padding_mask else None, positions)
        if not sum(_erased(span.tokens, self.markers) for span in spans):
            # Several sequences in a row are kept apart by a mask of the caller's, or by flash attention, or by us.
            stock_separates = self.separates(module) if mask is None else not is_padding_mask
            if len(spans) <= len(ids) or stock_separates or cache is not None:
                return None
        _refuse_unpackable(given, cache, has_own_mask=mask is not None and not is_padding_mask)

        rows, mask = arrange(module, spans, ids.device)
        longest, limit = max(int(row.positions.max()) + 1 for row in rows), context_limit(module.config)
        if limit and longest > limit:
            raise ValueError(f"A live context reaches {longest:,} tokens, but the model takes at most {limit:,}.")
        sources, positions = (_padded([row[field] for row in rows], ids.device) for field in (0, 1))
        index = np.zeros(ids.numel(), dtype=np.int64)
        for number, row in enumerate(rows):
            index[row.places] = row.states + number * sources.shape[1]

        replaced = {*LAYOUT_ARGUMENTS, *HEAD_ARGUMENTS, "position_ids", "return_dict"}
        packed = {name: value for name, value in given.items() if name not in replaced and value is not None}
        packed |= {name: packed[name].flatten(0, ids.ndim - 1)[sources] for name in TOKEN_ARGUMENTS if name in packed}
        packed |= {"attention_mask": mask, "use_cache": False, "return_dict": True}
        # A model with a convention of its own numbers ordinary rows best itself.
        if isinstance(mask, dict) or mask.ndim > 2 or rope_length(module.config) or positions[:, 0].any():
            packed["position_ids"] = positions
        reset_rope(module)
        _thread.layouts[id(module)] = Layout(given, ids.shape, positions, torch.from_numpy(index))
        return (), packed

    def _reduced_rows(self, module: Any, spans: list[Span], device: torch.device) -> tuple[list[Row], Tensor]:
        rows = []
        for tokens, places, first_position in spans:
            live: list[int] = []  # where each token of the context stands in the span
            start = 0
            for stop, reduction in [*follow([], tokens, self.markers), (len(tokens), None)]:
                live += range(start, stop)
                # A matched [RETURN] is never read. It gets the state of the last token that it leaves.
                own, states = places[max(start - 1, 0) : stop], np.arange(len(live) or 1)
                rows.append(Row(places[live or [-1]], states + first_position, own, states[-len(own) :]))
                if reduction:
                    reduction.apply(live)
                start = stop + 1
        return rows, _padded([np.ones_like(row.sources) for row in rows], device)

    def after(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        layout = _thread.layouts.pop(id(module), None)  # also after an error, which leaves no output
        return None if layout is None or output is None else _gather(module, kwargs, output, layout)

    def _token_ids(self, module: Any, given: dict[str, Any]) -> Tensor | None:
        """Among embeddings, as prompt tuning passes, the markers are known by theirs, up to rounding."""
        if (ids := given.get("input_ids")) is not None or (embeddings := given.get("inputs_embeds")) is None:
            return ids
        if type(module) in self.inner_classes:
            return None
        if module.training and hasattr(module.get_input_embeddings(), "neftune_noise_alpha"):
            raise NotImplementedError("Under NEFTune's noise, PENCIL cannot find its markers among inputs_embeds.")
        ids = torch.full(embeddings.shape[:-1], -1, device=embeddings.device)
        with torch.no_grad():
            known = module.get_input_embeddings().forward(ids.new_tensor([self.markers]))[0].to(embeddings)
        for marker, embedding in zip(self.markers, known, strict=True):
            ids.masked_fill_((embeddings.detach() - embedding).norm(dim=-1) <= embedding.norm() / 100, marker)
        return ids


def _erased(tokens: list[int], markers: Markers) -> int:
    """How many tokens the rule takes away. Raises `ValueError` if it takes all, and more follow."""
    context: list[int] = []
    for stop, _ in follow(context, tokens, markers):
        if not context and stop + 1 < len(tokens):
            raise ValueError(f"The [RETURN] at token {stop:,} leaves no token to predict from.")
    return len(tokens) - len(context)


def _spans(ids: Tensor, mask: Tensor | None, positions: Tensor | None) -> list[Span]:
    """The batch's sequences without padding. As in padding-free batches, position 0 starts a new one."""
    tokens, width = ids.numpy(force=True), ids.shape[1]
    real = np.ones_like(tokens) if mask is None else mask.numpy(force=True)
    numbers = None if positions is None else np.broadcast_to(positions.numpy(force=True), tokens.shape)
    spans = []
    for row in range(len(tokens)):
        columns = np.flatnonzero(real[row])
        starts: Any = [] if numbers is None else np.flatnonzero(numbers[row, columns[1:]] == 0) + 1
        for part in filter(len, np.split(columns, starts)):
            first = 0 if numbers is None else int(numbers[row, part[0]])
            spans.append(Span(tokens[row, part].tolist(), part + row * width, first))
    return spans


def _refuse_unpackable(given: dict[str, Any], cache: Any, has_own_mask: bool) -> None:
    known = {*TOKEN_ARGUMENTS, *LAYOUT_ARGUMENTS, *HEAD_ARGUMENTS, "attention_mask", "position_ids"}
    refused = [name for name, value in given.items() if isinstance(value, Tensor) and name not in known]
    refused += ["output_attentions"] if given.get("output_attentions") else []
    refused += ["training on a cache, as prefix tuning does"] if cache is not None else []
    refused += ["an attention_mask that is not 2D"] if has_own_mask and cache is None else []
    if refused:
        raise NotImplementedError(f"PENCIL does not support {' or '.join(refused)} on input with a matched [RETURN].")


def _padded(arrays: list[np.ndarray], device: torch.device) -> Tensor:
    padded = np.zeros((len(arrays), max(map(len, arrays))), dtype=np.int64)
    for row, array in zip(padded, arrays, strict=True):
        row[: len(array)] = array
    return torch.from_numpy(padded).to(device)


@torch.compiler.disable
def _gather(module: Any, packed: dict[str, Any], output: Any, layout: Layout) -> Any:
    """Puts each output that has an entry for each token in the input's shape."""
    given, positions, index = layout.given, layout.positions, layout.index.to(layout.positions.device)
    outputs = [output]
    if longest := rope_length(module.config):
        # Shorter contexts need passes that RoPE takes for as short. They see none of the tokens moved for that.
        lengths = index.new_tensor([longest(position + 1) for position in positions.flatten()[index].tolist()])
        reset_rope(module)
        for length in lengths.unique()[:-1].tolist():
            index = index + (lengths == length) * len(outputs) * positions.numel()
            with stock_forward():
                outputs.append(module.forward(**packed | {"position_ids": positions.clamp(max=length - 1)}))

    def gather(*values: Any) -> Any:
        value = values[0]
        if isinstance(value, tuple):
            return tuple(map(gather, *values))
        if not isinstance(value, Tensor) or value.ndim < 2:
            return value
        value = torch.cat(values) if len(values) > 1 else value
        if values[0].shape[:2] == positions.shape and value.ndim > 2:
            return value.flatten(0, 1).index_select(0, index.to(value.device)).unflatten(0, layout.shape)
        return value[index.to(value.device)] if len(values[0]) == positions.numel() else value  # router logits are flat

    for name in list(output):
        output[name] = gather(*(each[name] for each in outputs))
    if given.get("use_cache"):
        for name in CACHE_NAMES[:2]:
            if name in output.__dataclass_fields__:
                output[name] = _NoCache()
    if "logits" in output:  # The model has no body apart from its head.
        keep = given.get("logits_to_keep", 0)
        output["logits"] = output.logits[:, slice(-keep, None) if isinstance(keep, int) else keep]
        if given.get("labels") is not None:
            targets = {name: given[name] for name in HEAD_ARGUMENTS[:3] if name in given}
            loss = module.loss_function(output.logits, vocab_size=output.logits.shape[-1], **targets)
            output = type(output)(loss=loss, **output)
    return output.to_tuple() if given.get("return_dict") is False else output


class _NoCache(DynamicCache):
    def update(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("A pass over a matched [RETURN] leaves no cache. For one, pass reduce(input_ids, config).")
