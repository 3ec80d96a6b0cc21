"""From a FASP program to a transformer's weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from ...core.markers import DEFAULT_SPELLINGS
from ...hf.enable import enable_pencil
from .circuit import Average, Circuit, Column, Form, Head, Neuron, Position, Unit
from .language import END, Program
from .layout import Layout
from .modeling_fasp import FaspConfig, FaspForCausalLM
from .precision import Precision, find_precision


class Sublayer(NamedTuple):
    sizes: dict[str, int]
    weights: dict[str, torch.Tensor]


def compile_program(program: Program) -> tuple[FaspForCausalLM, PreTrainedTokenizerFast]:
    """A transformer that writes the same next token as `program`, and a tokenizer that splits at white space.

    `model.config.max_position_embeddings` is the context up to which that is certain. If the vocabulary has `END`,
    generation stops there; if it has the three markers, `generate(..., pencil=True)` works.
    """
    circuit = Circuit(program)
    layout = Layout(circuit)
    precision = find_precision(circuit, [head for units in layout.sublayers for head in _by_head(units)])
    sublayers = [
        _attention(heads, layout, precision) if (heads := _by_head(units)) else _feed_forward(units, layout)
        for units in layout.sublayers
    ]

    weights = _embeddings(layout, len(program.vocabulary))
    for index, sublayer in enumerate(sublayers):
        weights |= {f"sublayers.{index}.{name}": tensor for name, tensor in sublayer.weights.items()}
    weights["lm_head.weight"], weights["lm_head.bias"] = layout.reading(circuit.scores)
    weights["tolerance"] = _tensor(precision.score_tolerance)

    tokenizer = _tokenizer(program.vocabulary, precision.context)
    config = FaspConfig(
        vocab_size=len(program.vocabulary),
        dimensions=layout.names,
        sublayers=[sublayer.sizes for sublayer in sublayers],
        max_position_embeddings=precision.context,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        dtype="float64",
    )
    with torch.device("meta"):
        model = FaspForCausalLM(config)
    model.load_state_dict(weights, assign=True)
    if set(DEFAULT_SPELLINGS) <= set(program.vocabulary):
        enable_pencil(model, tokenizer)
    return model.eval().requires_grad_(False), tokenizer


def _embeddings(layout: Layout, vocabulary: int) -> dict[str, torch.Tensor]:
    columns = [unit for unit in layout.embedded if isinstance(unit, Column)]
    position = next((unit for unit in layout.embedded if isinstance(unit, Position)), None)
    table = _tensor([column.entries for column in columns]).view(len(columns), vocabulary)
    return {
        "embed_tokens.weight": table.T @ layout.writing([*columns]).T + layout.constants(),
        "embed_position.weight": layout.writing([position]),
    }


def _by_head(units: list[Unit]) -> dict[Head, list[Average]]:
    heads: dict[Head, list[Average]] = {}
    for unit in units:
        if isinstance(unit, Average):
            heads.setdefault(unit.head, []).append(unit)
    return heads


def _attention(heads: dict[Head, list[Average]], layout: Layout, precision: Precision) -> Sublayer:
    key_size = max(1, *(len(head.keys) for head in heads))
    value_size = max(map(len, heads.values()))
    reads: list[Form] = []
    writes: list[Unit | None] = []
    for head, averages in heads.items():
        reads += _padded(head.queries, key_size, Form()) + _padded(head.keys, key_size, Form())
        reads += _padded([average.value for average in averages], value_size, Form())
        writes += _padded(averages, value_size, None)
    weight, bias = layout.reading(reads)
    weights = {
        "qkv_proj.weight": weight,
        "qkv_proj.bias": bias,
        "out_proj.weight": layout.writing(writes),
        "tolerance": _tensor([precision.head_tolerances[head] for head in heads]).view(-1, 1, 1),
    }
    return Sublayer({"heads": len(heads), "key_size": key_size, "value_size": value_size}, weights)


def _feed_forward(units: list[Unit], layout: Layout) -> Sublayer:
    neurons = [unit for unit in units if isinstance(unit, Neuron)]
    weight, bias = layout.reading([neuron.up for neuron in neurons] + [neuron.gate for neuron in neurons])
    weights = {"up_gate_proj.weight": weight, "up_gate_proj.bias": bias, "down_proj.weight": layout.writing([*neurons])}
    return Sublayer({"neurons": len(neurons)}, weights)


def _tokenizer(vocabulary: list[str], context: int) -> PreTrainedTokenizerFast:
    # No start token, which the program would count. No token holds a space, so an unknown word raises.
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(vocabulary)}, unk_token=" "))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        model_max_length=context,
        padding_side="left",
        model_input_names=["input_ids", "attention_mask"],
        **({"eos_token": END, "pad_token": END} if END in vocabulary else {}),
    )


def _padded[Item](items: Sequence[Item], size: int, filler: Item) -> list[Item]:
    return [*items, *[filler] * (size - len(items))]


def _tensor(numbers: Any) -> torch.Tensor:
    return torch.tensor(numbers, dtype=torch.float64)
