"""examples/tasks/expressions.py before its brackets had names: each call copies its part of the expression."""

import pencil_hf as pencil
from examples.tasks.expressions import OPERATORS, SIZES, random_tree  # noqa: F401


def text(tree):
    return f" {tree}" if isinstance(tree, int) else f" ( {tree[1]}{text(tree[2])}{text(tree[3])} )"


@pencil.traced(call=text)
def value(tree):
    return tree if isinstance(tree, int) else OPERATORS[tree[1]](value(tree[2]), value(tree[3]))


def example(rng, size):
    tree = random_tree(rng, range(size))
    with pencil.Trace() as trace:
        value(tree)
    return {"prompt": f"{text(tree)} =", "completion": str(trace)}
