"""Whether some of the named digits add up to a target, by backtracking. The size is the number of digits."""

from string import ascii_lowercase

import pencil_hf as pencil

SIZES = range(1, 7)


@pencil.traced(call=lambda items, target: f" need {target} from {items[0][0] if items else 'end'}")
def reaches(items, target):
    if not items or not target:
        return not target
    (_, digit), *rest = items
    pencil.think(f" {digit} {'fits' if digit <= target else 'over'}")
    return (digit <= target and reaches(rest, target - digit)) or pencil.tail_call(reaches, rest, target)


def example(rng, size):
    items = [(name, rng.randint(1, 9)) for name in rng.sample(ascii_lowercase, size)]
    target = rng.randint(1, 25)
    with pencil.Trace() as trace:
        reaches(items, target)
    return {
        "prompt": f"{target} : {' '.join(f'{name} {digit}' for name, digit in items)} end",
        "completion": str(trace),
    }
