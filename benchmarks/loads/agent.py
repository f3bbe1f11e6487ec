"""Workload W in runs of ten steps, as an agent for `stepfleet worker`."""

from peers.workload import SYSTEM, TOOLS, model

from stepfleet import Agent, Budgets, ScriptedModel, ToolCall, tool


def script(turn) -> str | list[ToolCall]:
    reply = model(turn.step)
    return reply if isinstance(reply, str) else [ToolCall(call["name"], call["input"]) for call in reply]


def _agent(its_model) -> Agent:
    tools = [tool(idempotent=True)(each) for each in TOOLS.values()]
    return Agent("w", its_model, SYSTEM, tools, Budgets(max_tokens=10**6, max_usd=10, max_seconds=3600))


through_sdk = _agent("claude-sonnet-5-5")
scripted = _agent(ScriptedModel(script))
