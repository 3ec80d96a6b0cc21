"""Long multiplication, least significant digit first. The size is the number of digits in each factor."""

from string import ascii_lowercase

import pencil_hf as pencil

SIZES = range(1, 5)


def text(digits):
    return "".join(f" {name} {digit}" for name, digit in digits.items())


@pencil.traced(call=lambda a, row, factor, total: f" {row} *{factor}", answer=text)
def add_row(a, row, factor, total):
    """Adds `a` times `factor` to the total. Its lowest digit is then final, and takes the row's name."""
    places = [row.upper(), *map(str.upper, list(a)[1:]), "TOP"]
    result, carry = {}, 0
    for (name, digit), place, above in zip(a.items(), places, places[1:], strict=False):
        pencil.think(f" {name} {digit} *{factor} {digit * factor % 10} {digit * factor // 10} ^{carry}")
        pencil.think(f" {(part := digit * factor + carry) % 10} {part // 10} {above} {total.get(above, 0)}")
        carry, result[place] = divmod(part + total.get(above, 0), 10)
        pencil.think(f" {place} {result[place]} ^{carry}")
    return result | {"TOP": carry}


@pencil.traced(call=lambda a, b: " multiply", answer=text)
def multiply(a, b):
    total = {}
    for row, factor in b.items():
        total |= add_row(a, row, factor, total)
    return {name.upper(): total[name.upper()] for name in [*b, *list(a)[1:], "top"]}


def example(rng, size):
    names = rng.sample(ascii_lowercase, 2 * size)  # a digit is found by its name, and not by counting
    a, b = ({name: rng.randrange(10) for name in part} for part in (names[:size], names[size:]))
    with pencil.Trace() as trace:
        multiply(a, b)
    return {"prompt": f"{text(a)} times{text(b)} =", "completion": str(trace)}
