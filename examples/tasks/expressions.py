"""Nested arithmetic mod 10. The size is the number of operators."""

from string import ascii_lowercase

import pencil_hf as pencil

SIZES = range(1, 9)
OPERATORS = {"+": lambda a, b: (a + b) % 10, "*": lambda a, b: a * b % 10, "max": max}


def text(tree):
    """Each bracket has a name, so its end is found by a look-up and not by counting."""
    if isinstance(tree, int):
        return f" {tree}"
    name, operator, left, right = tree
    return f" ({name} {operator}{text(left)}{text(right)} {name})"


def value(tree, trace):
    if isinstance(tree, int):
        trace.write(f" {tree}")
        return tree
    name, operator, left, right = tree
    with trace.call(f" ({name} {operator}") as call:
        result = OPERATORS[operator](value(left, trace), value(right, trace))
        call.answer(f" {result} {name})")  # the bracket shows where to read on
    return result


def random_tree(rng, names):
    if not names:
        return rng.randrange(10)
    cut = rng.randint(1, len(names))
    return names[0], rng.choice(list(OPERATORS)), random_tree(rng, names[1:cut]), random_tree(rng, names[cut:])


def example(rng, size):
    tree, trace = random_tree(rng, rng.sample(ascii_lowercase, size)), pencil.Trace()
    value(tree, trace)
    return {"prompt": f"{text(tree)} =", "completion": str(trace)}
