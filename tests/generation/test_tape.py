"""A tape plays what its function would do, or is not offered."""

import pytest
import torch

from pencil_hf.core.tape import Tape, player, single_step

WEIGHT = torch.arange(8.0)


def taped(forward, counts=(4, 6)):
    return player(*(Tape(forward, count, [torch.rand(count, 8)]) for count in counts))


def reshapes(x):
    """Its 4 is the first tape's count by chance."""
    first, second = x.view(len(x), 2, 4).unbind(1)
    return torch.cat([second * 4, first], dim=-1).reshape((1, len(x), -1)) + torch.arange(len(x))[:, None]


def writes_in_place(x):
    y = (x * WEIGHT).contiguous()
    y[:, 0] = y[:, 1]
    y += x
    y[:, 2].neg_()
    return torch.add(y, other=x, alpha=2).float()


@single_step
def branches(x):
    return x + 1 if len(x) > 6 else x - 1


def branches_within_a_step(x):
    return branches(x) * 2


@pytest.mark.parametrize("forward", [reshapes, writes_in_place, branches_within_a_step])
def test_any_count_plays(forward):
    play = taped(forward)
    for count in (1, 4, 9, 1):
        x = torch.rand(count, 8)
        torch.testing.assert_close(play(count, x), forward(x))


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x * (len(x) + 1),
        lambda x: x[: len(x) // 2],
        lambda x: x + 1 if len(x) > 5 else x * 1,
        lambda x: x + 1 if x.sum() > 0 else x - 1,
        lambda x: x + torch.from_numpy(x.numpy() * 2),
    ],
)
def test_what_depends_on_more_than_the_count_is_not_played(forward):
    assert taped(forward) is None


def test_two_tapes_of_one_count_prove_nothing():
    assert taped(reshapes, counts=(4, 4)) is None
