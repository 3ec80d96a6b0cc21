"""Sorts different numbers below 30. The size is how many."""

import pencil_hf as pencil

SIZES = range(1, 9)


def text(numbers):
    return "".join(f" {number}" for number in numbers) + " ;"


@pencil.traced(call=lambda numbers: f" sort{text(numbers)}", answer=text)
def quicksort(numbers):
    if len(numbers) < 2:
        return numbers
    pivot, *rest = numbers
    pencil.think("".join(f" {number} {'<' if number < pivot else '>'}" for number in rest))
    smaller = quicksort([number for number in rest if number < pivot])
    return [*smaller, pivot, *quicksort([number for number in rest if number > pivot])]


def example(rng, size):
    numbers = rng.sample(range(30), size)
    with pencil.Trace() as trace:
        quicksort(numbers)
    return {"prompt": text(numbers), "completion": str(trace)}
