"""The agent under test, and the script that its model follows: four steps of two calls each, then an answer."""

import asyncio
import os
import secrets

from stepfleet import Agent, AnthropicModel, CallContext, ToolCall, tool

STEPS = 5


@tool(idempotent=True)
async def look_up(step: int) -> str:
    """Read something."""
    await asyncio.sleep(0.005)
    return f"read {step}"


@tool
async def charge(step: int, ctx: CallContext) -> str:
    """Do something that must not be done twice."""
    receipt = secrets.token_hex(6)
    # One appending write, so that the line is whole however the process dies.
    ledger = os.open(os.environ["CHAOS_LEDGER"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(ledger, f"{ctx.run_id} {step} {receipt}\n".encode())
    os.close(ledger)
    await asyncio.sleep(0.02)
    return f"receipt {receipt}"


def script(turn):
    if turn.step >= STEPS - 1 or turn.wrap_up:
        return f"answer to {turn.task}"
    return [ToolCall("look_up", {"step": turn.step}), ToolCall("charge", {"step": turn.step})]


agent = Agent("chaos", model=AnthropicModel("claude-sonnet-5-5", max_tokens=128), tools=[look_up, charge])
