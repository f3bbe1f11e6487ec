"""Threads for blocking tools.

An executor will not do. Calls would queue behind its cap while their timeouts ran, a few hung calls would take its
threads for good, and it joins them all at exit.
"""

import asyncio
import contextvars
import logging
import os
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

log = logging.getLogger("stepfleet")

_IDLE_SECONDS = 60.0


class _Job:
    def __init__(self, tool: str, function: Callable[..., Any], arguments: dict[str, Any]) -> None:
        self.tool, self.function, self.arguments = tool, function, arguments
        self.context = contextvars.copy_context()
        # The error travels as a value, because a future refuses StopIteration.
        self.outcome: asyncio.Future[tuple[Any, BaseException | None]] = asyncio.get_running_loop().create_future()
        self.running = False
        self.abandoned = False

    def deliver(self, outcome: tuple[Any, BaseException | None]) -> None:
        if not self.outcome.done():
            self.outcome.set_result(outcome)


class _Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.lock = threading.Lock()
        self.idle: list[SimpleQueue[_Job]] = []
        self.abandoned: Counter[str] = Counter()

    def start(self, job: _Job) -> None:
        with self.lock:
            # The thread used last goes first, so that the rest of a burst's threads stay idle and expire.
            inbox = self.idle.pop() if self.idle else None
        if inbox is None:
            inbox = SimpleQueue[_Job]()
            threading.Thread(target=self._serve, args=(inbox,), name="stepfleet-tool", daemon=True).start()
        inbox.put(job)

    def abandon(self, job: _Job) -> None:
        with self.lock:
            if not job.running:
                return
            job.abandoned = True
            self.abandoned[job.tool] += 1
        log.warning("tool.thread_abandoned", extra={"tool": job.tool})

    def _serve(self, inbox: SimpleQueue[_Job]) -> None:
        while True:
            try:
                self._run(inbox.get(timeout=_IDLE_SECONDS), inbox)
            except Empty:
                with self.lock:
                    if inbox in self.idle:  # Otherwise it has just been taken, and a job is on its way.
                        self.idle.remove(inbox)
                        return

    def _run(self, job: _Job, inbox: SimpleQueue[_Job]) -> None:
        with self.lock:
            job.running = not job.outcome.cancelled()
        outcome: tuple[Any, BaseException | None] = None, None
        if job.running:
            try:
                outcome = job.context.run(job.function, **job.arguments), None
            except BaseException as error:
                outcome = None, error
        with self.lock:
            job.running = False
            if job.abandoned:
                self.abandoned[job.tool] -= 1
            self.idle.append(inbox)
        with suppress(RuntimeError):  # The loop closed while the function ran.
            job.outcome.get_loop().call_soon_threadsafe(job.deliver, outcome)


_pool = _Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.reset)  # A child inherits the idle list, but not its threads.


async def in_thread(tool: str, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Cancelling this returns at once. A function that has begun runs on; one that has not never will."""
    job = _Job(tool, function, arguments)
    _pool.start(job)
    try:
        value, error = await job.outcome
    except asyncio.CancelledError:
        _pool.abandon(job)
        raise
    if error is not None:
        raise error
    return value


def abandoned_threads() -> dict[str, int]:
    """How many threads are still running a call that timed out or was cancelled, by tool name."""
    with _pool.lock:
        return dict(+_pool.abandoned)
