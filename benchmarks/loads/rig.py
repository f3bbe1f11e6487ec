"""A server, a stand-in and workers, and the readings taken from them. CPU and memory come from Linux's /proc."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from peers.workload import TASK

from loads.agent import script
from stepfleet import Client, Submission
from stepfleet.testing import LocalServer, StandIn, WorkerProcess

STEPS = 10


@dataclass
class Reading:
    steps_per_second: float
    worker_cpu_ms: float
    redis_cpu_ms: float
    stand_in_cpu_ms: float


class Rig:
    folder = Path(__file__).parent.parent

    def __init__(self, stack: AsyncExitStack, server: LocalServer, api: StandIn, client: Client) -> None:
        self.server, self.api, self.client = server, api, client
        self.workers: list[WorkerProcess] = []
        self._stack = stack

    async def add_worker(
        self, concurrency: int, agent: str = "through_sdk", *, args: tuple[str, ...] = ()
    ) -> WorkerProcess:
        worker = WorkerProcess(
            f"loads.agent:{agent}",
            redis=self.server.url,
            concurrency=concurrency,
            env=self.api.env,
            cwd=self.folder,
            args=("--metrics-port", "0", *args),
        )
        self._stack.callback(worker.kill)
        self.workers.append(await asyncio.to_thread(worker.start))
        return worker

    async def submit(self, runs: int, *, spread: float = 0) -> list[str]:
        """`spread` seconds keeps the runs from moving in step, as real ones do not."""
        return await self.client.submit_many(Submission("w", TASK, delay=spread * n / runs) for n in range(runs))

    async def steps(self) -> int:
        agent = (await self.client.snapshot()).agents.get("w")
        return agent.counters.get(("steps",), 0) if agent else 0

    async def read(self, seconds: float) -> Reading:
        before = await self._totals()
        await asyncio.sleep(seconds)
        elapsed, steps, *cpu = (after - earlier for earlier, after in zip(before, await self._totals(), strict=True))
        return Reading(steps / elapsed, *(1000 * each / max(1, steps) for each in cpu))

    async def _totals(self) -> tuple[float, ...]:
        steps, workers = await self.steps(), sum(cpu_seconds(worker.pid) for worker in self.workers)
        return time.monotonic(), steps, workers, cpu_seconds(self.server.pid), time.process_time()


@asynccontextmanager
async def rig(latency: float) -> AsyncGenerator[Rig]:
    async with AsyncExitStack() as stack:
        server = stack.enter_context(LocalServer(appendonly="everysec"))
        api = stack.enter_context(StandIn(script, latency=latency, keep_requests=False))
        yield Rig(stack, server, api, await stack.enter_async_context(Client(server.url)))
        if api.rejected:
            raise SystemExit(f"the stand-in rejected a request: {api.rejected[0]}")


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def memory_mb(pid: int, *, peak: bool = False) -> float:
    name = "VmHWM:" if peak else "VmRSS:"
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name)) * 1024 / 1e6
