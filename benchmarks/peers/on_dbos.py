"""DBOS on Postgres: a workflow for each run, with one DBOS step for the model and one for both tools."""

import uvloop
from dbos import DBOS, SetWorkflowID
from psycopg import AsyncConnection
from stores import postgres_bytes, postgres_durability
from workload import (
    FIRST_MESSAGE,
    W,
    calls_in,
    in_flight,
    measure,
    model_message,
    outputs_in,
    read_options,
    results_message,
)


@DBOS.step()
async def ask_model(history: list[dict]) -> dict:
    return model_message(len(history) // 2)


@DBOS.step()
async def call_tools(calls: list[dict]) -> dict:
    return await results_message(calls)


@DBOS.workflow()
async def agent(first: dict) -> dict:
    history = [first]
    while True:
        history.append(await ask_model(history))
        if not (calls := calls_in(history[-1])):
            return history[-1]
        history.append(await call_tools(calls))


class Dbos:
    def __init__(self, probe: AsyncConnection, durability: str) -> None:
        self.probe = probe
        self.durability = durability

    async def run(self, run_id: str) -> None:
        with SetWorkflowID(run_id):
            await agent(FIRST_MESSAGE)

    async def run_all(self, run_ids: list[str]) -> None:
        await in_flight(self.run, run_ids)

    async def stored_outputs(self, run_id: str) -> list[str]:
        return outputs_in([FIRST_MESSAGE, *(step["output"] for step in await DBOS.list_workflow_steps_async(run_id))])

    async def stored_bytes(self) -> int:
        return await postgres_bytes(self.probe)


async def main() -> None:
    async with await AsyncConnection.connect(W.url, autocommit=True) as probe:
        await measure(Dbos(probe, await postgres_durability(probe)))


if __name__ == "__main__":
    read_options()
    DBOS(config={"name": "workload-w", "system_database_url": W.url, "enable_otlp": False, "log_level": "WARNING"})
    DBOS.launch()
    try:
        uvloop.run(main())
    finally:
        DBOS.destroy()
