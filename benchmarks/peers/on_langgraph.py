"""LangGraph on Postgres, with a model node and a tools node, and `durability="sync"`.

As it comes: `MessagesState`, `ToolNode` and one saver. With --tuned: plain dictionaries in a `DeltaChannel`, which
stores only what a node added, a bare tools node, and several savers, since each one serialises its writes.
"""

import itertools
from contextlib import AsyncExitStack
from typing import Annotated, TypedDict

import uvloop
from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import tool
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from psycopg import AsyncConnection
from stores import postgres_bytes, postgres_durability
from workload import (
    FIRST_MESSAGE,
    TASK,
    TOOLS,
    W,
    calls_in,
    in_flight,
    measure,
    model,
    model_message,
    outputs_in,
    read_options,
    results_message,
)

TUNED_SAVERS = 8


def loop_of(state: type, ask_model, call_tools, route) -> StateGraph:
    graph = StateGraph(state).add_node("model", ask_model).add_node("tools", call_tools)
    return graph.add_edge(START, "model").add_conditional_edges("model", route).add_edge("tools", "model")


def usual_graph() -> StateGraph:
    async def ask_model(state: MessagesState) -> dict:
        reply = model(len(state["messages"]) // 3)
        if isinstance(reply, str):
            return {"messages": [AIMessage(reply)]}
        calls = [{"id": call["id"], "name": call["name"], "args": call["input"]} for call in reply]
        return {"messages": [AIMessage("", tool_calls=calls)]}

    return loop_of(MessagesState, ask_model, ToolNode([tool(each) for each in TOOLS.values()]), tools_condition)


def extend(messages: list, writes: list[list]) -> list:
    return [*messages, *itertools.chain.from_iterable(writes)]


def plain(message: dict) -> dict:
    """An update without the role, for which LangGraph would turn the dictionary into a slower message object."""
    return {"history": [{"content": message["content"]}]}


class DeltaState(TypedDict):
    history: Annotated[list, DeltaChannel(extend, snapshot_frequency=1000)]


def tuned_graph() -> StateGraph:
    async def ask_model(state: DeltaState) -> dict:
        return plain(model_message(len(state["history"]) // 2))

    async def call_tools(state: DeltaState) -> dict:
        return plain(await results_message(calls_in(state["history"][-1])))

    async def route(state: DeltaState) -> str:
        return "tools" if calls_in(state["history"][-1]) else END

    return loop_of(DeltaState, ask_model, call_tools, route)


class LangGraph:
    def __init__(self, savers: list[AsyncPostgresSaver], tuned: bool, probe: AsyncConnection, durability: str) -> None:
        graph = tuned_graph() if tuned else usual_graph()
        self.graphs = itertools.cycle([graph.compile(checkpointer=saver) for saver in savers])
        self.tuned = tuned
        self.probe = probe
        self.durability = durability

    async def run(self, run_id: str) -> None:
        start = plain(FIRST_MESSAGE) if self.tuned else {"messages": [HumanMessage(TASK)]}
        config = {"configurable": {"thread_id": run_id}, "recursion_limit": 2 * W.steps + 10}
        await next(self.graphs).ainvoke(start, config, durability="sync")

    async def run_all(self, run_ids: list[str]) -> None:
        await in_flight(self.run, run_ids)

    async def stored_outputs(self, run_id: str) -> list[str]:
        state = (await next(self.graphs).aget_state({"configurable": {"thread_id": run_id}})).values
        if self.tuned:
            return outputs_in(state["history"])
        return [message.content for message in state["messages"][1:] if message.content]

    async def stored_bytes(self) -> int:
        return await postgres_bytes(self.probe)


async def main(tuned: bool) -> None:
    async with AsyncExitStack() as stack:
        probe = await stack.enter_async_context(await AsyncConnection.connect(W.url, autocommit=True))
        savers = [
            await stack.enter_async_context(AsyncPostgresSaver.from_conn_string(W.url))
            for _ in range(TUNED_SAVERS if tuned else 1)
        ]
        await savers[0].setup()
        await measure(LangGraph(savers, tuned, probe, await postgres_durability(probe)))


if __name__ == "__main__":
    uvloop.run(main(read_options("--tuned").tuned))
