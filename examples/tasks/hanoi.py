"""The Tower of Hanoi, with its moves as the answer. The size is the number of discs."""

from string import ascii_lowercase

import pencil_hf as pencil

SIZES = range(1, 5)


def text(moves):
    return "".join(f" {disc} {source}>{target}" for disc, source, target in moves) + " ;"


@pencil.traced(call=lambda discs, source, target: f" move {source}>{target} {' '.join(discs)} :", answer=text)
def move(discs, source, target):
    """The largest disc comes first."""
    largest, *others = discs
    if not others:
        return [(largest, source, target)]
    [spare] = set("ABC") - {source, target}
    before = move(others, source, spare)
    pencil.think(f" {largest} {source}>{target}")
    return [*before, (largest, source, target), *move(others, spare, target)]


def example(rng, size):
    discs = rng.sample(ascii_lowercase, size)  # named at random, so that there are problems to hold out
    source, target = rng.sample("ABC", 2)
    with pencil.Trace() as trace:
        move(discs, source, target)
    return {"prompt": f"{source}>{target} {' '.join(discs)} :", "completion": str(trace)}
