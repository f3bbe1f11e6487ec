"""What the guards do to a small batch of runs, on a real server and two workers, with a scripted model.

python examples/reference_results.py
"""

import asyncio
import logging
from decimal import Decimal

from stepfleet import Agent, Budgets, Client, LoopDetector, ScriptedModel, ToolCall, Worker, run_metrics, tool
from stepfleet.testing import LocalServer


@tool(idempotent=True)
async def search(query: str) -> str:
    """Search the help pages."""
    return f"One page mentions {query}."


def script(turn):
    """Each call is billed 80 tokens and $0.0008. The task says how the model behaves."""
    if turn.wrap_up:
        return "I found one page, and no answer in it."
    if turn.task == "wander":
        return ToolCall("search", {"query": f"topic {turn.step}"})
    calls = 6 if turn.task == "get stuck" else 1
    return ToolCall("search", {"query": "refunds"}) if turn.step < calls else "Refunds take five days."


model = ScriptedModel(script)
tight = Budgets(max_steps=4, max_tokens=600, max_usd=Decimal("0.02"), max_seconds=12)
AGENTS = [
    Agent("detection_on", model, tools=[search]),
    Agent("detection_off", model, tools=[search], loops=LoopDetector(warn_at=None, stop_at=None)),
    Agent("tight", model, tools=[search], budgets=tight),
]


async def threads_of(client, agent, tasks):
    run_ids = [await client.submit(agent, task) for task in tasks]
    return [await client.thread((await client.wait(run_id, timeout=60)).run_id) for run_id in run_ids]


async def main(url):
    async with Worker(AGENTS, url), Worker(AGENTS, url), Client(url) as client:
        print("Twenty tasks, of which five repeat one call six times:")
        for agent in ("detection_on", "detection_off"):
            figures = run_metrics(await threads_of(client, agent, ["answer"] * 15 + ["get stuck"] * 5))
            print(
                f"  {agent}: completion {figures.completion_rate:.0%}, p50 {figures.steps_p50} steps, "
                f"p95 {figures.steps_p95}, loop rate {figures.loop_rate:.0%}"
            )

        print("Budgets of 4 steps, 600 tokens, $0.02 and 12 s:")
        for thread in await threads_of(client, "tight", ["get stuck", "wander"]):
            trip = next(entry for entry in thread.trace if entry.kind == "trip")
            print(
                f"  {thread.task}: {thread.stop_reason} after {trip.step} steps and {trip.tokens} tokens; "
                f"{thread.usage.tokens} tokens and ${thread.usage.usd:.4f} with the wrap-up turn"
            )
            print(f"    because {trip.detail}\n    answer: {thread.answer}")


if __name__ == "__main__":
    logging.getLogger("stepfleet").setLevel(logging.ERROR)  # Each trip is also logged, as a warning.
    with LocalServer() as server:
        asyncio.run(main(server.url))
