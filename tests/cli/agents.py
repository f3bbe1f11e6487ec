"""Agents for the command line's tests. The task's first word picks what the model does."""

import asyncio
import threading
import time
from contextlib import asynccontextmanager
from pathlib import Path

from stepfleet import Agent, ModelError, ScriptedModel, ToolCall, ToolError, tool

NASTY = "\x1b[2J\x1b]0;title\x07\x9b31m\x7f\u202e[bold red]x[/nope] :smile:"


@tool(idempotent=True)
async def look(key: str) -> str:
    """Look something up."""
    if key == "bad":
        raise ToolError("there is no such key")
    return f"value of {key}"


@tool(approval=True)
async def refund(order: str) -> str:
    """Refund an order."""
    return f"refunded {order}"


@tool(idempotent=True, timeout=120)
async def linger(flag: str) -> str:
    """Say that it began, and go on until the flag is removed."""
    Path(flag).touch()
    while Path(flag).exists():
        await asyncio.sleep(0.02)
    return "released"


@tool
async def litter() -> str:
    """Leave a thread behind that Python would wait for at exit."""
    threading.Thread(target=time.sleep, args=(600,), daemon=False).start()
    return "littered"


def script(turn):
    word, _, rest = turn.task.partition(" ")
    if turn.wrap_up:
        return "best so far"
    if word == "loop":
        return ToolCall("look", {"key": "same"})
    if word == "wander" and turn.step < 5:
        return ToolCall("look", {"key": f"key {turn.step}"})
    if word == "locked":
        raise ModelError("the key was revoked", kind="account")
    if turn.step == 0:
        match word:
            case "look":
                return ToolCall("look", {"key": rest})
            case "refund":
                return [ToolCall("refund", {"order": order}) for order in rest.split(",")]
            case "linger":
                return ToolCall("linger", {"flag": rest})
            case "litter":
                return ToolCall("litter", {})
    return " ".join(["done:", turn.task, *turn.results])


@asynccontextmanager
async def no_database():
    raise ConnectionRefusedError("the database is down")
    yield


@asynccontextmanager
async def slow_start():
    print("starting", flush=True)
    await asyncio.sleep(600)
    yield


@asynccontextmanager
async def blocking_start():
    print("starting", flush=True)
    time.sleep(600)
    yield


support = Agent("support", ScriptedModel(script), tools=[look, refund, linger, litter])
strict = Agent("strict", ScriptedModel(script), tools=[look], on_trip="fail")
failing = Agent("failing", ScriptedModel(script), lifespan=no_database)
slow = Agent("slow", ScriptedModel(script), lifespan=slow_start)
blocking = Agent("blocking", ScriptedModel(script), lifespan=blocking_start)
keyless = Agent("keyless", "claude-sonnet-5-5")
