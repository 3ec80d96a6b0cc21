"""`traced`: turns a recursive function's calls and results into a trace."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial, wraps
from inspect import isasyncgenfunction, iscoroutinefunction, isgeneratorfunction, ismethod
from typing import Any, NamedTuple

from .trace import DONE, Trace, recording
from .wording import call_wording, word

# Python's recursion limit counts the frames of one thread, so deep recursion moves on to a new one this often.
CALLS_PER_THREAD = 100


class _Traced(NamedTuple):
    function: Callable[..., Any]
    call: Callable[..., str]
    answer: Callable[[Any], str]
    lazy: bool


class _Step(NamedTuple):
    traced: _Traced
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def describe(self) -> str:
        if self.traced.lazy:
            raise TypeError(
                f"@traced cannot write {self.traced.function.__name__}: a generator or coroutine keeps its place "
                "outside the text. Return a list of the results, or the first one, instead."
            )
        return self.traced.call(*self.args, **self.kwargs)

    def run(self) -> Any:
        return self.traced.function(*self.args, **self.kwargs)


def traced(
    function: Callable[..., Any] | None = None,
    *,
    call: Callable[..., str] | None = None,
    answer: Callable[[Any], str] = word,
) -> Callable[..., Any]:
    """Inside `with Trace() as trace:`, writes each call of the decorated function, and its result, to `trace`.

    Elsewhere the function runs as it always did. While tracing, Python's recursion limit does not apply.

    Args:
        call: Turns the arguments into the text that opens the call. By default: the name, then each argument,
            defaults included.
        answer: Turns the result into the text that survives. If that is blank, " done" stands for it.

    Example:

    ```python
    >>> @traced
    ... def factorial(n):
    ...     return n * factorial(n - 1) if n > 1 else 1
    >>> with Trace() as trace:
    ...     result = factorial(2)
    >>> str(trace)
    '[CALL] factorial 2[CALL] factorial 1[SEP] 1[RETURN][SEP] 2[RETURN]'
    ```
    """
    if function is None:
        return partial(traced, call=call, answer=answer)
    if isinstance(function, staticmethod | classmethod):
        return type(function)(traced(function.__func__, call=call, answer=answer))  # type: ignore[return-value]
    lazy = isgeneratorfunction(function) or iscoroutinefunction(function) or isasyncgenfunction(function)
    parts = _Traced(function, call_wording(function, call), answer, lazy)

    @wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result: Any = _Step(parts, args, kwargs)
        if traces := recording.get():
            return _record_at_any_depth(traces[-1], result)
        while isinstance(result, _Step):
            result = result.run()
        return result

    wrapper.__dict__["_traced"] = parts
    return wrapper


def tail_call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`return tail_call(f, x)` in a traced function is `return f(x)` that first erases the caller's thoughts."""
    parts = getattr(function, "_traced", None)
    # Another decorator on top inherits the attribute, and would be skipped.
    if parts is None or getattr(function, "__wrapped__", None) is not parts.function:
        raise ValueError(f"tail_call needs a function whose outermost decorator is @traced, not {function!r}.")
    return _Step(parts, (function.__self__, *args) if ismethod(function) else args, kwargs)


def think(text: str) -> None:
    """Writes `text` to the trace that is being recorded, if there is one."""
    if traces := recording.get():
        traces[-1].write(text)


def _record_at_any_depth(trace: Trace, step: _Step) -> Any:
    if (trace.depth + 1) % CALLS_PER_THREAD:
        return _record(trace, step)
    with ThreadPoolExecutor(max_workers=1) as thread:
        return thread.submit(copy_context().run, _record, trace, step).result()


def _record(trace: Trace, step: _Step) -> Any:
    text = step.describe()
    before = trace.watch.enter(text, [*step.args, *step.kwargs.values()])
    with trace.call(text) as call:
        while isinstance(result := step.run(), _Step):
            step = result
            call.tail(step.describe())
        answer = step.traced.answer(result)
        call.answer(DONE if isinstance(answer, str) and not answer.strip(" ") else answer)
    trace.watch.leave(text, before, answer)
    return result
