"""Temporal on its dev server, which is not its production server.

The model is an activity that receives the history, and the tools are local activities. With local activities alone,
Temporal would not store each step before the next.
"""

import asyncio
from datetime import timedelta

import uvloop
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker
from workload import (
    FIRST_MESSAGE,
    W,
    calls_in,
    in_flight,
    measure,
    model_message,
    outputs_in,
    read_options,
    result_block,
)

QUEUE = "workload-w"
TIMEOUT = timedelta(minutes=5)


@activity.defn
async def ask_model(history: list) -> dict:
    return model_message(len(history) // 2)


@activity.defn
async def call_tool(call: dict) -> dict:
    return await result_block(call)


@workflow.defn
class AgentLoop:
    @workflow.run
    async def run(self, first: dict) -> dict:
        history = [first]
        while True:
            history.append(await workflow.execute_activity(ask_model, history, start_to_close_timeout=TIMEOUT))
            if not (calls := calls_in(history[-1])):
                return history[-1]
            results = (workflow.execute_local_activity(call_tool, c, start_to_close_timeout=TIMEOUT) for c in calls)
            history.append({"role": "user", "content": await asyncio.gather(*results)})


class Temporal:
    durability = "Temporal's dev server, SQLite in memory"

    def __init__(self, client: Client) -> None:
        self.client = client
        self.started: list[str] = []

    async def run(self, run_id: str) -> None:
        self.started.append(run_id)
        await self.client.execute_workflow(
            AgentLoop.run, FIRST_MESSAGE, id=run_id, task_queue=QUEUE, task_timeout=timedelta(minutes=2)
        )

    async def run_all(self, run_ids: list[str]) -> None:
        await in_flight(self.run, run_ids)

    async def stored_outputs(self, run_id: str) -> list[str]:
        handle = self.client.get_workflow_handle(run_id)
        inputs = [
            event.activity_task_scheduled_event_attributes.input.payloads
            async for event in handle.fetch_history_events()
            if event.HasField("activity_task_scheduled_event_attributes")
        ]
        [history] = await self.client.data_converter.decode(inputs[-1])
        return outputs_in([*history, await handle.result()])

    async def stored_bytes(self) -> int:
        """The size of the workflows' histories, as the server counts it."""
        descriptions = [await self.client.get_workflow_handle(run_id).describe() for run_id in self.started]
        return sum(description.raw_info.history_size_bytes for description in descriptions)


async def main() -> None:
    client = await Client.connect(W.url)
    async with Worker(
        client,
        task_queue=QUEUE,
        workflows=[AgentLoop],
        activities=[ask_model, call_tool],
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_concurrent_activities=W.in_flight,
        max_concurrent_local_activities=2 * W.in_flight,
    ):
        await measure(Temporal(client))


if __name__ == "__main__":
    read_options()
    uvloop.run(main())
