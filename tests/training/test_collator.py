import copy
from random import Random

import numpy as np
import pytest
import torch
from generation.naive import pencil_model, random_trace, stock_model
from oracle import gradient, per_sequence_loss
from tiny import END, FAMILIES, MARKERS, tiny_model
from transformers import (
    Gemma2Config,
    Gemma2ForCausalLM,
    Qwen2MoeConfig,
    Qwen2MoeForCausalLM,
    Trainer,
    TrainingArguments,
)

from pencil_hf import PencilCollator
from pencil_hf.core.forward import Span
from pencil_hf.hf.loading import attach_rule
from pencil_hf.training import block_attention, blocks, flex
from pencil_hf.training.packed_row import concatenate, pack
from pencil_hf.training.packing import cut_into_windows

CALL, SEP, RETURN = MARKERS
# The stock loss is computed in float32 whatever the model's type.
CLOSE = {"atol": 2e-6, "rtol": 1e-5, "check_dtype": False}


class MarkersOnly:
    """As much of a tokenizer as the collator needs."""

    init_kwargs = {}
    ids = {"[CALL]": CALL, "[SEP]": SEP, "[RETURN]": RETURN}

    def convert_tokens_to_ids(self, tokens):
        return [self.ids[token] for token in tokens]

    def convert_ids_to_tokens(self, index):
        return {value: key for key, value in self.ids.items()}[index]


def example(prompt, trace):
    return {"input_ids": prompt + trace, "labels": [-100] * len(prompt) + trace}


def examples(seed=0):
    rng = Random(seed)
    return [
        example([4, 5], [CALL, SEP, RETURN, CALL, CALL, 6, SEP, RETURN, SEP, RETURN, END]),  # empty T and A
        example([CALL, 7], [8, SEP, CALL, 9, RETURN, SEP, 5, RETURN, END]),  # empty C, a tail call
        example([CALL, 4, SEP, 5, RETURN, 6], [CALL, 7, SEP, 8, RETURN, END]),  # a worked example in the prompt
        example([9], [END]),
        example([4, 5, 6], random_trace(rng, 150)),
    ]


def windows(rows, size):
    return [cut for row in rows for cut in cut_into_windows(*row.values(), MARKERS, window=size, max_context=None)]


def packed(rows):
    return concatenate([pack(Span(row["input_ids"], np.arange(len(row["input_ids"]))), MARKERS) for row in rows])


def erasures(rows):
    return torch.from_numpy(packed(rows).erased_at)


def packed_loss(model, rows):
    return model(**PencilCollator(MarkersOnly(), model=model)(rows)).loss


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradient_equal_one_row_per_reduced_sequence(family, implementation, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", 32)  # so that keys carry over many blocks
    model = pencil_model(family, attention=implementation, **no_dropout(family))
    loss = per_sequence_loss(model, examples(), MARKERS)
    expected = gradient(model, loss)
    for rows in (examples(), windows(examples(), 7)):
        found = packed_loss(model, rows)
        torch.testing.assert_close(found, loss, **CLOSE)
        torch.testing.assert_close(gradient(model, found), expected, **CLOSE)

    # One step of plain descent at rate 1 moves the weights by the gradient.
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach().clone()
    rows = windows(examples(), 40)
    arguments = TrainingArguments(
        tmp_path,
        max_steps=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=len(rows),
        gradient_checkpointing=True,
        optim="sgd",
        learning_rate=1.0,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    Trainer(model, arguments, train_dataset=rows, data_collator=PencilCollator(MarkersOnly(), model=model)).train()
    torch.testing.assert_close(before - torch.nn.utils.parameters_to_vector(model.parameters()), expected, **CLOSE)


def no_dropout(family):
    return {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0} if family == "gpt2" else {}


@pytest.mark.parametrize("seed", range(5))
def test_unsupervised_stretches_inside_a_trace(seed):
    rng, model = Random(seed), pencil_model("llama")
    row = example([4, 5], random_trace(rng, 60))
    row["labels"][3:-1] = [label if rng.random() < 0.5 else -100 for label in row["labels"][3:-1]]
    expected = per_sequence_loss(model, [row], MARKERS)
    torch.testing.assert_close(packed_loss(model, windows([row], rng.randint(1, 5))), expected, **CLOSE)


def test_a_sliding_window_that_the_model_applies_only_through_its_mask():
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = Qwen2MoeConfig(
        **sizes, vocab_size=16, intermediate_size=16, mlp_only_layers=[0, 1], use_sliding_window=True, sliding_window=4
    )
    config.initializer_range = 0.3
    config.pencil = MARKERS.to_config()
    attach_rule(model := Qwen2MoeForCausalLM(config).double().eval())
    expected = per_sequence_loss(model, examples(), MARKERS)
    torch.testing.assert_close(packed_loss(model, examples()), expected, **CLOSE)


@pytest.mark.parametrize("window", [None, 5])
def test_the_gpu_mask_lists_every_visible_pair(window):
    erased_at, positions = erasures(examples() * 2), torch.from_numpy(packed(examples() * 2).row.positions)[None]
    mask, index = flex.flex_mask(erased_at, window), torch.arange(len(erased_at))
    visible = (index <= index[:, None]) & (index[:, None] < erased_at)
    if window:
        visible &= positions.T - positions < window
    tiles = mask.to_dense()[0, 0].bool()[index // flex.TILE][:, index // flex.TILE]
    assert torch.equal(tiles & mask.mask_mod(0, 0, index[:, None], index), visible)
    assert not tiles[-1, 0]


@pytest.mark.parametrize("kept", [0, 2000, 1 << 30])
@pytest.mark.parametrize(("window", "dropout"), [(None, 0), (5, 0.3)])
def test_block_attention_has_the_gradient_of_its_output(window, dropout, kept, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", 6)
    monkeypatch.setattr(block_attention, "KEPT_WEIGHTS", kept)
    erased_at = erasures(examples()[:3])
    plan = blocks.plan_blocks(erased_at, window)

    def attend(*states):
        torch.manual_seed(0)  # the same weights drop out each time
        return block_attention.BlockAttention.apply(*states, plan, dropout)

    shapes = [(4, len(erased_at), 3), (2, len(erased_at), 3), (2, len(erased_at), 5)]
    states = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(attend, states, fast_mode=True)


def test_a_second_derivative_is_refused():
    model = pencil_model("llama")
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(packed_loss(model, examples()), list(model.parameters()), create_graph=True)


def test_dropout_keeps_the_mean_of_the_attention_weights():
    torch.manual_seed(0)
    plan, ones = blocks.plan_blocks(torch.full((400,), 400), None), torch.ones(1, 400, 1)
    sums = block_attention.BlockAttention.apply(ones, ones, ones, plan, 0.3)
    assert sums.mean() == pytest.approx(1, abs=0.02) and sums.std() > 0.02


def test_capped_scores_give_the_stock_gradient():
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = Gemma2Config(**sizes, vocab_size=16, intermediate_size=16, head_dim=8, attn_logit_softcapping=0.5)
    config.initializer_range, config._attn_implementation = 0.5, "eager"
    config.pencil = MARKERS.to_config()
    attach_rule(model := Gemma2ForCausalLM(config).double().eval())
    expected = gradient(model, per_sequence_loss(model, examples(), MARKERS))
    torch.testing.assert_close(gradient(model, packed_loss(model, examples())), expected, **CLOSE)


def test_the_gradient_under_autocast_is_as_close_as_the_stock_one():
    model = pencil_model("gpt2", dtype=torch.float32, **no_dropout("gpt2"))
    expected, errors = gradient(model, per_sequence_loss(model, examples(), MARKERS)), []
    for loss_of in (lambda: per_sequence_loss(model, examples(), MARKERS), lambda: packed_loss(model, examples())):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of()
        errors.append((gradient(model, loss) - expected).norm())
    assert errors[1] < 2 * errors[0]


def test_attention_work_grows_linearly_with_the_trace():
    def scores(repeats):
        row = example([4] * 20, [CALL, *[5] * 30, SEP, RETURN] * repeats + [END])
        erased_at = erasures([row])
        return sum(len(block.keys) for block in blocks.plan_blocks(erased_at, None))

    assert scores(400) < 11 * scores(40)


def test_the_collator_leaves_the_model_as_it_is():
    def state():
        return [
            copy.copy(each)
            for module in model.modules()
            for each in (vars(module), module._modules, module._forward_pre_hooks)
        ], copy.deepcopy(vars(model.config))

    model = pencil_model("gpt2")
    before = state()
    PencilCollator(MarkersOnly(), model=model)
    assert state() == before


def test_a_model_that_does_not_follow_the_rule_is_refused():
    with pytest.raises(ValueError, match="enable_pencil"):
        PencilCollator(MarkersOnly(), model=tiny_model("llama"))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (example([4], [5, RETURN, END]), r"\[RETURN\] at token 2 has no"),
        (example([4], [SEP, CALL, RETURN]), r"\[RETURN\] at token 3 has no"),
        (example([CALL], [SEP, RETURN, END]), "no token to predict from"),
        (example([4], [5] * 16 + [END]), "reaches 17 tokens.*at most 16"),
        (example([4, 5], []), "nothing to learn"),
    ],
)
def test_a_malformed_trace_is_reported_with_its_row(row, cause):
    collator = PencilCollator(MarkersOnly(), model=pencil_model("llama", context=16))
    with pytest.raises(ValueError, match=f"Row 1 .*{cause}"):
        collator([example([4], [5] * 15 + [END]), row])


@pytest.mark.parametrize("gpus", [2, 7])
def test_data_parallel_gets_a_row_for_each_gpu(gpus, tmp_path, monkeypatch):
    """Trainer multiplies the mean of the replicas' losses by the number of GPUs."""

    class DataParallel(torch.nn.Module):
        def __init__(self, module):
            super().__init__()
            self.module = module

        def forward(self, **inputs):
            parts = zip(*(value.chunk(gpus) for value in inputs.values()), strict=False)  # as its scatter does
            return {"loss": torch.stack([self.module(**dict(zip(inputs, part, strict=True))).loss for part in parts])}

    model = pencil_model("llama")
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: gpus)
        batch = PencilCollator(MarkersOnly(), model=model)(examples())
    trainer = Trainer(model, TrainingArguments(tmp_path, use_cpu=True))
    trainer.args._n_gpu = gpus
    count = trainer._get_num_items_in_batch([batch], torch.device("cpu"))
    loss = trainer.compute_loss(DataParallel(model), batch, num_items_in_batch=count).mean()
    torch.testing.assert_close(loss, per_sequence_loss(model, examples(), MARKERS), **CLOSE)


def test_a_mixture_of_experts_has_the_router_loss_of_a_padded_batch():
    model, rows = stock_model("mixtral", output_router_logits=True), examples()
    padded = {
        name: torch.nn.utils.rnn.pad_sequence([torch.tensor(row[name]) for row in rows], True, filler)
        for name, filler in (("input_ids", END), ("labels", -100))
    }
    mask = torch.arange(padded["labels"].shape[1]) < torch.tensor([[len(row["labels"])] for row in rows])
    expected, found = model(**padded, attention_mask=mask), model(**PencilCollator(MarkersOnly(), model)(rows))
    torch.testing.assert_close((found.loss, found.aux_loss), (expected.loss, expected.aux_loss))
    torch.testing.assert_close(
        found.loss - model.router_aux_loss_coef * found.aux_loss, per_sequence_loss(model, rows, MARKERS)
    )


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_rows_without_a_reduction_do_not_see_each_other(family):
    model, rows = pencil_model(family), [example([4, 5], [6, 7, END]), example([8], [9, 9, END])]
    torch.testing.assert_close(packed_loss(model, rows), per_sequence_loss(model, rows, MARKERS), **CLOSE)


def test_a_padded_row_is_refused():
    collator, row = PencilCollator(MarkersOnly(), model=pencil_model("llama")), example([END, 4], [5, END])
    assert collator([row | {"attention_mask": [1, 1, 1, 1]}])["input_ids"].shape == (1, 4)
    with pytest.raises(ValueError, match="padded"):
        collator([row | {"attention_mask": [0, 1, 1, 1]}])
