"""Workload W, and the measurement that every system goes through. Standard library only: each environment imports it.

The model answers at once. Each step but the last asks for two tools, with arguments that change each step. Each tool
does nothing and returns 1 KB. Every step is stored before the next begins. So W measures only what the runtime adds.

The clock runs from the first submission until the last run's end is stored. Start-up and a warm-up come before it,
and the check comes after.
"""

import argparse
import asyncio
import base64
import json
import os
import random
import sys
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

SYSTEM = "You look things up."
TASK = "Read every page, then answer."
ANSWER = "Done."
RESULT_BYTES = 1024
MAX_STEPS = 500
_READ_BACK = 10  # Runs whose stored history is compared with what it should be.

# Random, so that no store wins by compressing a repeated character.
_RANDOM = random.Random(0)
_PAGES = [base64.b32encode(_RANDOM.randbytes(RESULT_BYTES * 5 // 8)).decode() for _ in range(2 * MAX_STEPS)]


@dataclass
class Workload:
    steps: int = 10
    runs: int = 100
    in_flight: int = 100
    url: str = ""
    server_pid: int | None = None
    model_calls: int = 0
    tool_calls: int = 0


W = Workload()


def model(step: int) -> list[dict] | str:
    """The reply to a history with `step` model turns in it: tool calls, or the answer."""
    W.model_calls += 1
    if step == W.steps - 1:
        return ANSWER
    return [
        {"id": f"call_{step}_0", "name": "search", "input": {"page": 2 * step}},
        {"id": f"call_{step}_1", "name": "fetch", "input": {"page": 2 * step + 1}},
    ]


async def search(page: int) -> str:
    """Search for a page."""
    W.tool_calls += 1
    return _PAGES[page]


async def fetch(page: int) -> str:
    """Fetch a page."""
    W.tool_calls += 1
    return _PAGES[page]


TOOLS = {"search": search, "fetch": fetch}


# For systems with no message format of their own: the Messages API's.

FIRST_MESSAGE = {"role": "user", "content": [{"type": "text", "text": TASK}]}


def model_message(step: int) -> dict:
    reply = model(step)
    blocks = [{"type": "text", "text": reply}] if isinstance(reply, str) else [{"type": "tool_use", **c} for c in reply]
    return {"role": "assistant", "content": blocks}


def calls_in(message: dict) -> list[dict]:
    return [block for block in message["content"] if block["type"] == "tool_use"]


async def result_block(call: dict) -> dict:
    return {"type": "tool_result", "tool_use_id": call["id"], "content": await TOOLS[call["name"]](**call["input"])}


async def results_message(calls: list[dict]) -> dict:
    return {"role": "user", "content": await asyncio.gather(*map(result_block, calls))}


def outputs_in(messages: Iterable[dict]) -> list[str]:
    blocks = [block for message in list(messages)[1:] for block in message["content"]]
    return [block.get("content") or block["text"] for block in blocks if block["type"] != "tool_use"]


class System(Protocol):
    durability: str

    async def run_all(self, run_ids: list[str]) -> None:
        """Start these runs, `W.in_flight` at a time, and return when the end of each is stored."""

    async def stored_outputs(self, run_id: str) -> list[str]:
        """The run's tool results and then its answer, read back from the store."""

    async def stored_bytes(self) -> int:
        """Everything in the store."""


async def in_flight(run: Callable[[str], Awaitable[object]], run_ids: list[str]) -> None:
    waiting = iter(run_ids)

    async def slot() -> None:
        for run_id in waiting:
            await run(run_id)

    await asyncio.gather(*(slot() for _ in range(W.in_flight)))


def read_options(*flags: str) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("--url", required=True, help="an empty store: compare.py starts one")
    parser.add_argument("--server-pid", type=int, help="the store's process, to count its CPU")
    parser.add_argument("--steps", type=int, default=W.steps)
    parser.add_argument("--runs", type=int, default=W.runs)
    parser.add_argument("--in-flight", type=int, default=W.in_flight)
    for flag in flags:
        parser.add_argument(flag, action="store_true")
    options = parser.parse_args()
    if not 1 <= options.steps <= MAX_STEPS or options.runs < 1 or options.in_flight < 1:
        parser.error(f"--steps must be 1 to {MAX_STEPS}, and --runs and --in-flight 1 or more")
    W.url, W.server_pid = options.url, options.server_pid
    W.steps, W.runs, W.in_flight = options.steps, options.runs, min(options.in_flight, options.runs)
    return options


async def measure(system: System) -> None:
    """Warm up, time W, check that it was all done, and print the figures as one line of JSON."""
    steps, W.steps = W.steps, 2
    await system.run_all([f"warm-{number}" for number in range(min(W.in_flight, 10))])
    W.steps, W.model_calls, W.tool_calls = steps, 0, 0
    run_ids = [f"run-{number}" for number in range(W.runs)]
    bytes_before = await system.stored_bytes()

    server_before = _server_cpu()
    cpu_before, began = time.process_time(), time.perf_counter()
    await system.run_all(run_ids)
    cpu, seconds = time.process_time() - cpu_before, time.perf_counter() - began
    server_cpu = None if server_before is None else _server_cpu() - server_before

    stored = await system.stored_bytes() - bytes_before
    total = W.runs * steps
    if (W.model_calls, W.tool_calls) != (total, 2 * (total - W.runs)):
        raise SystemExit(f"{total} steps made {W.model_calls} model calls and {W.tool_calls} tool calls: that is not W")
    expected = [*_PAGES[: 2 * (steps - 1)], ANSWER]
    for run_id in run_ids[:: -max(1, W.runs // _READ_BACK)]:
        if await system.stored_outputs(run_id) != expected:
            raise SystemExit(f"the stored history of {run_id} is not W's")
    figures = {
        "steps": steps,
        "runs": W.runs,
        "in_flight": W.in_flight,
        "seconds": seconds,
        "steps_per_second": total / seconds,
        "worker_cpu_ms": 1000 * cpu / total,
        "server_cpu_ms": None if server_cpu is None else 1000 * server_cpu / total,
        "stored_bytes": stored / W.runs,
        "message_bytes": await _message_bytes(),
        "durability": system.durability,
    }
    print(json.dumps(figures), flush=True)


async def _message_bytes() -> int:
    """One run's messages, as the Messages API's compact JSON."""
    messages = [FIRST_MESSAGE]
    for step in range(W.steps):
        messages.append(model_message(step))
        if calls := calls_in(messages[-1]):
            messages.append(await results_message(calls))
    return sum(len(json.dumps(message, separators=(",", ":"))) for message in messages)


def _server_cpu() -> float | None:
    """CPU seconds of the server and its children, living or reaped. None where there is no /proc."""
    if W.server_pid is None or not Path("/proc/self/stat").exists():
        return None
    ticks = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            fields = path.read_bytes().rpartition(b")")[2].split()
            if W.server_pid in (int(path.parent.name), int(fields[1])):
                ticks += sum(map(int, fields[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")
