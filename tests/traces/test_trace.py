import re
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_text import fib

from pencil_hf import Trace, escape, tail_call, think, traced


def reduce(text):
    """The rule on text. Returns what survives and the longest context, in pieces."""
    context, peak = [], 0
    for piece in re.split(r"(\[CALL]|\[SEP]|\[RETURN])", text):
        if piece == "[RETURN]":
            sep = len(context) - 1 - context[::-1].index("[SEP]")
            call = sep - 1 - context[:sep][::-1].index("[CALL]")
            del context[call : sep + 1]
        elif piece:
            context.append(piece)
        peak = max(peak, len(context))
    return "".join(context), peak


def test_nested_calls_tail_calls_and_a_call_without_an_answer():
    trace = Trace()
    with trace.call(" a") as outer:
        with trace.call():
            trace.write(" b")
        outer.tail(" c")
        outer.answer(" d")
    trace.write(" e")
    assert str(trace) == "[CALL] a[CALL] b[SEP] done[RETURN][SEP][CALL] c[RETURN][SEP] d[RETURN] e"


texts = st.lists(st.sampled_from(["[", "CALL]", "[SEP]", "RETURN", "]", " x"]), max_size=4).map("".join)
programs = st.recursive(texts, lambda inner: st.tuples(st.lists(inner, max_size=3), st.lists(texts, max_size=2), texts))


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(programs, max_size=4))
def test_only_top_level_text_and_answers_survive_whatever_is_written(program):
    trace = Trace()

    def run(step):
        if isinstance(step, str):
            trace.write(step)
            return step
        body, tails, answer = step
        with trace.call() as call:
            for inner in body:
                run(inner)
            for tail in tails:
                call.tail(tail)
            call.answer(answer)
        return answer

    expected = "".join([run(step) for step in program])
    assert reduce(str(trace))[0].replace("\u2060", "") == expected


def test_a_marker_written_in_pieces_stays_text():
    trace = Trace()
    trace.write("[RET")
    trace.write("URN]")
    assert str(trace) == escape("[RETURN]") != "[RETURN]"


def test_misuse_is_refused_and_leaves_the_trace_whole():
    trace = Trace()
    with trace.call() as outer:
        with pytest.raises(ValueError, match="unfinished"):
            str(trace)
        with trace.call(), pytest.raises(ValueError, match="innermost"):
            outer.answer(" x")
        with pytest.raises(TypeError, match="not int"):
            outer.answer(1)
        outer.answer(" y")
        with pytest.raises(ValueError, match="has been answered"):
            trace.write(" z")
    with pytest.raises(ValueError, match="innermost"):
        outer.tail(" z")
    assert str(trace) == "[CALL][CALL][SEP] done[RETURN][SEP] y[RETURN]"


def test_a_traced_function_writes_its_calls_and_results():
    with Trace() as trace:
        assert fib(2) == 1
    assert fib(10) == 55
    assert str(trace) == "[CALL] fib 2[CALL] fib 1[SEP] 1[RETURN][CALL] fib 0[SEP] 0[RETURN][SEP] 1[RETURN]"


def test_formats_thoughts_methods_and_tail_calls():
    class Euclid:
        @traced(call=lambda self, a, b: f" {a} {b}", answer=lambda result: f" gcd {result}")
        def gcd(self, a, b):
            think(" ?")
            return tail_call(self.gcd, b, b=a % b) if b else a

    with Trace() as trace:
        assert Euclid().gcd(6, 3) == 3
    assert Euclid().gcd(12, 18) == 6
    assert str(trace) == "[CALL] 6 3 ?[SEP][CALL] 3 0[RETURN] ?[SEP] gcd 3[RETURN]"


def test_tail_call_needs_a_traced_function():
    with pytest.raises(ValueError, match="@traced"):
        tail_call(len, "x")
    with pytest.raises(ValueError, match="@traced"):
        tail_call(cache(fib), 1)


def test_an_exception_closes_the_calls_that_it_leaves():
    @traced
    def fail(n):
        return fail(n - 1) if n else 1 / 0

    with Trace() as trace, pytest.raises(ZeroDivisionError):
        fail(250)
    assert str(trace).count("[RETURN]") == 251
    assert reduce(str(trace))[0] == " ZeroDivisionError"


def test_recursion_goes_far_past_the_interpreters_limit():
    @traced
    def count(n):
        return count(n - 1) + 1 if n else 0

    limit = sys.getrecursionlimit()
    with Trace() as trace:
        assert count(20_000) == 20_000
    assert str(trace).count("[RETURN]") == 20_001
    assert sys.getrecursionlimit() == limit


def test_a_million_tail_calls_keep_the_context_flat():
    @traced(call=" {}".format)
    def loop(n):
        return tail_call(loop, n - 1) if n else "done"

    with Trace() as trace:
        loop(1_000_000)
    assert reduce(str(trace)) == (" done", 5)


def test_traces_do_not_mix_when_nested_or_in_threads():
    def record(n):
        with Trace() as outer:
            with Trace():
                fib(3)
            fib(n)
        return str(outer)

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(record, [15, 16])) == [record(15), record(16)]
    assert record(1) == "[CALL] fib 1[SEP] 1[RETURN]"


def written(function, *args, **kwargs):
    with Trace() as trace:
        function(*args, **kwargs)
    return str(trace)


@traced
def same(value):
    return value


@dataclass
class Box:
    items: set


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ({"b", "c", "a"}, "{'a', 'b', 'c'}"),
        (frozenset({100, 9, 8}), "{8, 9, 100}"),
        ({frozenset("b"), frozenset("ca"), 1}, "{1, {'a', 'c'}, {'b'}}"),
        ([{"k": {8, 1}}, (set(),)], "[{'k': {1, 8}}, ({},)]"),
        (Box({8, 1}), "Box(items={1, 8})"),
        ([max, fib], "[max, fib]"),
        ("", "''"),
        (None, "None"),
        ("<a at 0x1>", "<a at 0x1>"),
    ],
)
def test_values_are_written_the_same_in_every_process(value, text):
    assert written(same, value) == f"[CALL] same {text}[SEP] {text}[RETURN]"


@pytest.mark.parametrize("value", [object(), [object()], map(str, "a"), (n for n in "a")])
def test_a_value_that_shows_only_its_address_is_refused(value):
    with pytest.raises(TypeError, match="cannot write <"):
        written(same, value)
    with pytest.raises(TypeError, match="cannot write <"):
        written(traced(lambda: value))


def test_a_generator_is_refused_only_while_tracing():
    @traced(answer=str)
    def count(n):
        yield from range(n)

    assert list(count(2)) == [0, 1]
    with pytest.raises(TypeError, match="count: a generator"):
        written(count, 2)


def test_methods_leave_out_a_self_that_has_no_text():
    class Solver:
        @traced
        def solve(self: Solver, n):
            return n

        @traced
        @staticmethod
        def alone(n):
            return n

        @classmethod
        @traced
        def make(cls, n):
            return n

    @dataclass
    class Leaf:
        n: int

        @traced
        def value(self):
            return self.n

    for name in "solve", "alone", "make":
        assert written(getattr(Solver(), name), 1) == f"[CALL] {name} 1[SEP] 1[RETURN]"
    assert written(Leaf(1).value).endswith("Leaf(n=1)[SEP] 1[RETURN]")


def test_a_call_reads_the_same_however_its_arguments_are_given():
    def add(a, b=2, *, scale=1):
        return (a + b) * scale

    plain, custom = traced(add), traced(add, call=lambda a, b, scale: f" {a}+{b}")
    for args, kwargs in ((1,), {}), ((1, 2), {}), ((), {"scale": 1, "b": 2, "a": 1}):
        assert written(plain, *args, **kwargs) == "[CALL] add 1 2 scale=1[SEP] 3[RETURN]"
        assert written(custom, *args, **kwargs) == "[CALL] 1+2[SEP] 3[RETURN]"
    assert written(traced(add, call=lambda a: f" {a}"), 1) == "[CALL] 1[SEP] 3[RETURN]"


def test_backtracking_by_exception_leaves_a_word_behind():
    @traced
    def pick(n):
        if n < 1:
            raise LookupError
        return n

    with Trace() as trace:
        try:
            pick(0)
        except LookupError:
            pick(1)
    assert reduce(str(trace))[0] == " LookupError 1"


def test_an_answer_that_formats_to_nothing_is_not_empty():
    assert written(traced(lambda: [], call=lambda: " f", answer="".join)) == "[CALL] f[SEP] done[RETURN]"
