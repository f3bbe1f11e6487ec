import pytest


@pytest.fixture
def settled(client):
    """Waits for a run to stop, and returns it with its thread."""

    async def wait(run_id):
        run = await client.wait(run_id, timeout=60)
        run.thread = await client.thread(run.id)
        return run

    return wait


@pytest.fixture
def play(client, serve, settled):
    """One run on a fleet of one worker."""

    async def play(agent, task="Go.", **options):
        async with serve(agent):
            return await settled(await client.submit(agent.name, task, **options))

    return play


@pytest.fixture
def counters(client):
    async def read(agent="agent"):
        return (await client.snapshot()).agents[agent].counters

    return read
