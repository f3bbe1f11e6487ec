"""A small tenant's wait for its first step: on an idle fleet, and behind another tenant's backlog."""

import argparse
import asyncio
import random
import time
from pathlib import Path
from statistics import median

from stepfleet import Agent, Client, ScriptedModel, Submission, ToolCall, tool
from stepfleet.testing import LocalServer, WorkerProcess

SLOTS, CALL_SECONDS = 64, 0.1


@tool(idempotent=True)
async def lookup(key: int) -> str:
    """Look a key up."""
    return f"value {key}"


async def script(turn):
    await asyncio.sleep(CALL_SECONDS * random.uniform(0.5, 1.5))  # Equal calls would free all the slots at once.
    return "Done." if turn.step == 2 else ToolCall("lookup", {"key": turn.step})


agent = Agent("shared", model=ScriptedModel(script), tools=[lookup])


async def small_tenants_wait(client: Client) -> float:
    run = await client.wait(await client.submit("shared", "Go", tenant="small"), 120)
    assert run.stop_reason == "finished", run
    return run.ended_at - run.submitted_at - run.usage.seconds  # A run's own clock starts at its first step.


async def measure(client: Client, backlog: int, probes: int) -> tuple[list[float], int, int]:
    """The waits, and the least backlog and scaling signal seen just before a probe."""
    waits, queued, work = [], [], []
    for _ in range(probes):
        while (missing := backlog - (state := (await client.snapshot()).agents["shared"]).queued) > 0:
            await client.submit_many(Submission("shared", "Go", tenant="large") for _ in range(missing + SLOTS))
        queued.append(state.queued)
        work.append(state.work)
        waits.append(await small_tenants_wait(client))
    return waits, min(queued), min(work)


async def compare(url: str, backlog: int, probes: int) -> None:
    async with Client(url) as client:
        await small_tenants_wait(client)  # Loads the scripts.
        print(f"One worker, {SLOTS} slots, runs of three {CALL_SECONDS:g} s calls, {probes} probes for each row.\n")
        print("| Other tenant's backlog | Scaling signal | Median wait | Longest wait |\n|---|---|---|---|")
        for size in (0, backlog):
            waits, queued, work = await measure(client, size, probes)
            print(f"| {queued:,} | {work:,} | {median(waits) * 1000:.0f} ms | {max(waits) * 1000:.0f} ms |")
        before, started = (await client.snapshot()).agents["shared"].queued, time.monotonic()
        await asyncio.sleep(3)
        rate = (before - (await client.snapshot()).agents["shared"].queued) / (time.monotonic() - started)
        print(
            f"\nThe backlog drains at {rate:.0f} runs/s, so first come, first served would be {backlog / rate:.0f} s."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backlog", type=int, default=100_000)
    parser.add_argument("--probes", type=int, default=40)
    options = parser.parse_args()
    with (
        LocalServer() as server,
        WorkerProcess("fairness:agent", redis=server.url, concurrency=SLOTS, cwd=Path(__file__).parent),
    ):
        asyncio.run(compare(server.url, options.backlog, options.probes))


if __name__ == "__main__":
    main()
