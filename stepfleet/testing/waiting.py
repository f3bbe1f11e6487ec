"""Wait for a condition instead of sleeping."""

import inspect
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar, overload

import anyio

T = TypeVar("T")


@overload
async def eventually(
    condition: Callable[[], Awaitable[T | None]], timeout: float = 30, *, what: str | None = None
) -> T: ...
@overload
async def eventually(condition: Callable[[], T | None], timeout: float = 30, *, what: str | None = None) -> T: ...
async def eventually(condition: Callable[[], object], timeout: float = 30, *, what: str | None = None) -> object:
    """Call `condition`, sync or async, until its value is true, and return that value. Else raise TimeoutError."""
    value = None
    with anyio.move_on_after(timeout):
        for pause in _pauses():
            result = condition()
            value = await result if inspect.isawaitable(result) else result
            if value:
                return value
            await anyio.sleep(pause)
    raise _gave_up(condition, what, timeout, value)


def wait_until(condition: Callable[[], T | None], timeout: float = 30, *, what: str | None = None) -> T:
    """Block until `condition()` is true, and return that value. Else raise TimeoutError."""
    deadline = time.monotonic() + timeout
    pauses = _pauses()
    while not (value := condition()):
        if time.monotonic() >= deadline:
            raise _gave_up(condition, what, timeout, value)
        time.sleep(next(pauses))
    if inspect.iscoroutine(value):  # Always true, so the wait would pass without checking anything.
        value.close()
        raise TypeError("wait_until() cannot await a condition: use `await eventually(...)`")
    return value


def _pauses() -> Iterator[float]:
    pause = 0.002
    while True:
        yield pause
        pause = min(pause * 1.5, 0.05)


def _gave_up(condition: Callable[[], object], what: str | None, timeout: float, last: object) -> TimeoutError:
    if what is None and inspect.isfunction(condition):
        what = f"{condition.__name__} at {condition.__code__.co_filename}:{condition.__code__.co_firstlineno}"
    return TimeoutError(f"waited {timeout:g} s for {what or condition}; its last value was {last!r}")
