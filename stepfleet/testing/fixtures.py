"""pytest fixtures. Enable them with `pytest_plugins = ["stepfleet.testing.fixtures"]` in your top-level conftest.py."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

import pytest

import stepfleet
from stepfleet import testing


@pytest.fixture(scope="session")
def anyio_backend() -> str:
    """stepfleet runs on asyncio only."""
    return "asyncio"


@pytest.fixture(scope="session")
def redis_server() -> Iterator[testing.LocalServer]:
    """One real server for the session. To kill or reconfigure a server, start a `LocalServer` of your own."""
    with testing.LocalServer() as server:
        yield server


@pytest.fixture
def redis_url(redis_server: testing.LocalServer) -> str:
    """The URL of the session's server, emptied for this test."""
    with redis_server.start().client() as connection:
        connection.flushall()  # pyright: ignore[reportUnknownMemberType]
    return redis_server.url


@pytest.fixture
async def client(redis_url: str) -> AsyncIterator[stepfleet.Client]:
    """A connected `Client`."""
    async with stepfleet.Client(redis_url) as connected:
        yield connected


@pytest.fixture
def stand_in() -> Iterator[testing.StandIn]:
    """A running stand-in for the Messages API. Give its `env` to a worker process."""
    with testing.StandIn() as api:
        yield api


@pytest.fixture
def start_worker(redis_url: str) -> Iterator[Callable[..., testing.WorkerProcess]]:
    """`start_worker("module:agent", lease=1)` returns a serving `WorkerProcess`; `wait=False` returns at once."""
    workers: list[testing.WorkerProcess] = []

    def start(*targets: str, wait: bool = True, redis: str = redis_url, **options: Any) -> testing.WorkerProcess:
        workers.append(testing.WorkerProcess(*targets, redis=redis, **options))
        return workers[-1].start(wait)

    yield start
    for number, worker in enumerate(workers, 1):
        worker.kill()
        print(f"--- worker {number} ---\n{worker.output}")  # pytest shows this only for a test that failed.


@pytest.fixture
def serve(redis_url: str) -> Callable[..., stepfleet.Worker]:
    """`async with serve(agent, concurrency=4) as worker:` works in the background of the test's own event loop."""

    def make(*agents: stepfleet.Agent, **options: Any) -> stepfleet.Worker:
        return stepfleet.Worker(list(agents), redis_url, **options)

    return make
