"""examples/tasks/multiplication.py before its digits had names: each call copies its lists."""

import pencil_hf as pencil

SIZES = range(1, 5)


def text(digits):
    return "".join(f" {digit}" for digit in digits) + " ;"


@pencil.traced(call=lambda a, digit, total, carry: f" add {digit} x{text(a)} to{text(total)} {carry}", answer=text)
def add_multiple(a, digit, total, carry):
    if not a:
        return [carry]
    high, low = divmod(a[0] * digit, 10)
    pencil.think(f" {a[0]} * {digit} = {low} {high}")
    for term in total[0], carry:
        high, low = divmod(10 * high + low + term, 10)
        pencil.think(f" + {term} = {low} {high}")
    return [low, *add_multiple(a[1:], digit, total[1:], high)]


@pencil.traced(call=lambda a, b, total: f" multiply{text(a)} by{text(b)} plus{text(total)}", answer=text)
def multiply(a, b, total):
    if not b:
        return total
    total = add_multiple(a, b[0], total, 0)
    return [total[0], *multiply(a, b[1:], total[1:])]


def example(rng, size):
    a, b = ([rng.randrange(10) for _ in range(size)] for _ in range(2))
    with pencil.Trace() as trace:
        multiply(a, b, [0] * size)
    return {"prompt": f"{text(a)} *{text(b)} =", "completion": str(trace)}
