"""Fairness between tenants, and rate limits shared by the fleet."""

import asyncio

import pytest

from stepfleet import Agent, Client, InvalidInput, ScriptedModel, Submission, Worker
from stepfleet.core.model import Reply
from stepfleet.core.usage import TokenCount
from stepfleet.queue import rate_limits
from stepfleet.queue.address import parse_address
from stepfleet.queue.store import Store
from stepfleet.testing import eventually
from tests.product.agents import echo, gated

pytestmark = pytest.mark.anyio


async def test_a_large_backlog_does_not_hold_up_another_tenant_and_all_of_it_is_counted(any_url):
    agent, gate, begun = gated()
    async with Client(any_url) as client:
        await client.submit_many(Submission("gated", "large", f"large-{n}", tenant="large") for n in range(2000))
        async with Worker(agent, any_url, concurrency=4):
            await eventually(lambda: len(begun) == 4)
            small = await client.submit("gated", "small", tenant="small")
            assert (await client.snapshot()).agents["gated"].work == 2001
            gate.set()
            await client.wait(small, 60)
    # It is third at worst in its partition, and the 16 partitions of a Cluster take turns.
    assert begun.index("small") <= (300 if "cluster" in any_url else 7)


async def test_tenants_take_turns_and_each_keeps_its_order(client, serve):
    agent, gate, begun = gated()
    gate.set()
    for tenant in "abc":
        await client.submit_many(Submission("gated", f"{tenant}{n}", tenant=tenant) for n in range(10))
    async with serve(agent, concurrency=1):
        await eventually(lambda: len(begun) == 30)
    for tenant in "abc":
        assert [task for task in begun if task[0] == tenant] == [f"{tenant}{n}" for n in range(10)]
        assert 3 <= sum(task[0] == tenant for task in begun[:12]) <= 5


async def test_two_workers_share_one_limit_on_requests_and_runs_go_on_when_it_is_lifted(client, serve, monkeypatch):
    monkeypatch.setattr(rate_limits, "LONGEST_WAIT", 0.2)
    await client.set_rate_limit("scripted", requests=3)
    started = (await client.snapshot()).at
    async with serve(echo), serve(echo):
        run_ids = await client.submit_many(Submission("echo", "hello") for _ in range(10))

        async def settled():
            runs = [await client.get(each) for each in run_ids]
            return sum(run.state == "done" for run in runs) >= 3 and any("rate limit" in run.detail for run in runs)

        await eventually(settled)
        snapshot = await client.snapshot()
        assert 3 <= snapshot.agents["echo"].counters["steps",] <= 3 + (snapshot.at - started) / 20
        await client.set_rate_limit("scripted")
        assert await client.rate_limits() == []
        runs = await asyncio.gather(*(client.wait(each, 12) for each in run_ids))
    assert {(run.stop_reason, run.usage.steps) for run in runs} == {("finished", 1)}


async def test_tokens_that_a_call_did_not_use_are_given_back(client, serve):
    reply = Reply(b'[{"type":"text","text":"Hi."}]', "answer", TokenCount(60, 5), "Hi.")
    await client.set_rate_limit("scripted", tokens=6000)
    async with serve(Agent("a", ScriptedModel(lambda turn: reply, output_tokens=4000))):
        for _ in range(20):  # At their worst, these would take 13 minutes.
            assert (await client.wait(await client.submit("a", "hello"), 20)).usage.tokens == 65


async def test_a_take_or_a_correction_sent_twice_counts_once(client, redis_url):
    await client.set_rate_limit("model", tokens=100)
    store = Store(parse_address(redis_url))
    await store.open(10)
    try:
        # As a pipeline is sent again after a lost reply: the repeat does not come straight after its original.
        assert [await rate_limits.take(store, "model", call, 50) for call in "abab"] == [0, 0, 0, 0]
        for call in "abab":
            await rate_limits.give_back(store, "model", call, 0, 20)
        assert await rate_limits.take(store, "model", "c", 75) > 0
        assert await rate_limits.take(store, "model", "d", 40) == 0
        await rate_limits.give_back(store, "model", "d", 0, -100)
        assert await rate_limits.take(store, "model", "e", 1) == rate_limits.LONGEST_WAIT
    finally:
        await store.close()


@pytest.mark.parametrize("limit", [{"requests": 0}, {"tokens": -1}, {"tokens": 1.5}])
async def test_a_bad_rate_limit_is_refused(client, limit):
    with pytest.raises(InvalidInput, match="whole number above zero"):
        await client.set_rate_limit("scripted", **limit)
