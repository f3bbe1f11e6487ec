"""`Client` for code that is not async. One background thread in each process runs the calls of every `SyncClient`."""

import asyncio
import os
import selectors
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterable
from functools import partial, wraps
from itertools import islice
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from stepfleet.core.limits import MAX_BACKLOG
from stepfleet.core.submission import Submission
from stepfleet.queue.client import SUBMIT_BATCH, Client

P = ParamSpec("P")
T = TypeVar("T")


class _Background:
    """By process id, so a forked child starts its own loop. It keeps its parent's, and never touches it."""

    def __init__(self) -> None:
        self._loops: dict[int, asyncio.AbstractEventLoop] = {}
        self._make_lock()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._make_lock)  # Another thread may have held it at the fork.

    def _make_lock(self) -> None:
        self._lock = threading.Lock()

    def loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if (loop := self._loops.get(os.getpid())) is None:
                # Not epoll: a child shares its parent's epoll set, and by closing a socket would deafen the parent.
                loop = asyncio.SelectorEventLoop(getattr(selectors, "PollSelector", selectors.SelectSelector)())
                threading.Thread(target=loop.run_forever, name="stepfleet-client", daemon=True).start()
                self._loops[os.getpid()] = loop
            return loop

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self.loop())
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, or a server's timeout signal, the call must not go on unseen.

    def tidy(self, pid: int, close: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Neither waits nor locks: the garbage collector calls this, on any thread and while the interpreter exits."""
        if pid == os.getpid() and (loop := self._loops.get(pid)):
            loop.call_soon_threadsafe(lambda: asyncio.run_coroutine_threadsafe(close(), loop))


_background = _Background()


def _blocking(
    method: Callable[Concatenate[Client, P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["SyncClient", P], T]:
    @wraps(method)
    def call(self: "SyncClient", /, *args: P.args, **kwargs: P.kwargs) -> T:
        return _background.run(method(self._client, *args, **kwargs))  # pyright: ignore[reportPrivateUsage]

    return call


def _iterating(
    method: Callable[Concatenate[Client, P], AsyncGenerator[T]],
) -> Callable[Concatenate["SyncClient", P], Generator[T]]:
    @wraps(method)
    def iterate(self: "SyncClient", /, *args: P.args, **kwargs: P.kwargs) -> Generator[T]:
        items, pid = method(self._client, *args, **kwargs), os.getpid()  # pyright: ignore[reportPrivateUsage]

        async def take() -> T | None:
            return await anext(items, None)

        try:
            while (item := _background.run(take())) is not None:
                yield item
        finally:
            _background.tidy(pid, items.aclose)

    return iterate


class SyncClient:
    """`Client`'s methods, blocking. Make one for the whole process: it is safe in threads, and across a fork.

    It connects on first use. In async code it works too, but blocks that event loop as any blocking call would.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        namespace: str | None = None,
        patience: float = 15,
        max_backlog: int = MAX_BACKLOG,
    ) -> None:
        self._connect = partial(Client, url, namespace=namespace, patience=patience, max_backlog=max_backlog)
        self._clients: dict[int, Client] = {}
        self._shown = f"Sync{self._client!r}"

    def __enter__(self) -> Self:
        _background.run(self._client.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return self._shown

    @property
    def _client(self) -> Client:
        if (pid := os.getpid()) not in self._clients:
            client = self._clients.setdefault(pid, self._connect())
            weakref.finalize(self, _background.tidy, pid, client.close).atexit = False
        return self._clients[pid]

    def submit_many(self, submissions: Iterable[Submission]) -> list[str]:
        """Returns the ids in order. If it raises, some were accepted: give each a `run_id`, and send them all again."""
        # Read on the caller's thread: the iterable may block, or be a query that is tied to that thread.
        remaining, run_ids = iter(submissions), list[str]()
        while batch := list(islice(remaining, SUBMIT_BATCH)):
            run_ids += _background.run(self._client.submit_many(batch))
        return run_ids

    close = _blocking(Client.close)
    submit = _blocking(Client.submit)
    get = _blocking(Client.get)
    thread = _blocking(Client.thread)
    wait = _blocking(Client.wait)
    events = _iterating(Client.events)
    finished = _iterating(Client.finished)
    cancel = _blocking(Client.cancel)
    approve = _blocking(Client.approve)
    deny = _blocking(Client.deny)
    resume = _blocking(Client.resume)
    follow_up = _blocking(Client.follow_up)
    delete = _blocking(Client.delete)
    runs = _iterating(Client.runs)
    workers = _blocking(Client.workers)
    snapshot = _blocking(Client.snapshot)
    pause = _blocking(Client.pause)
    unpause = _blocking(Client.unpause)
    set_cap = _blocking(Client.set_cap)
    remove_cap = _blocking(Client.remove_cap)
    caps = _blocking(Client.caps)
    set_rate_limit = _blocking(Client.set_rate_limit)
    rate_limits = _blocking(Client.rate_limits)
