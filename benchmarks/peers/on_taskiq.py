"""A hand-written loop on taskiq-redis streams: one task a step and an append-only history. No guards, no fencing."""

import asyncio

import uvloop
from msgspec import json
from redis.asyncio import Redis
from stores import redis_bytes, redis_durability
from taskiq.receiver import Receiver
from taskiq_redis import RedisStreamBroker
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


class TaskiqLoop:
    def __init__(self, redis: Redis, broker: RedisStreamBroker, durability: str) -> None:
        self.redis = redis
        self.durability = durability
        self.ended: dict[str, asyncio.Event] = {}

        @broker.task("step")
        async def step(run_id: str) -> None:
            history = await redis.lrange(run_id, 0, -1)
            added = [model_message(len(history) // 2)]
            if calls := calls_in(added[0]):
                added.append(await results_message(calls))
            await redis.rpush(run_id, *map(json.encode, added))
            if calls:
                await step.kiq(run_id)
            else:
                self.ended.pop(run_id).set()

        self.step = step

    async def run(self, run_id: str) -> None:
        ended = self.ended[run_id] = asyncio.Event()
        await self.redis.rpush(run_id, json.encode(FIRST_MESSAGE))
        await self.step.kiq(run_id)
        await ended.wait()

    async def run_all(self, run_ids: list[str]) -> None:
        await in_flight(self.run, run_ids)

    async def stored_outputs(self, run_id: str) -> list[str]:
        return outputs_in(map(json.decode, await self.redis.lrange(run_id, 0, -1)))

    async def stored_bytes(self) -> int:
        return await redis_bytes(self.redis)


async def main() -> None:
    pool = 2 * W.in_flight + 10
    # Without a socket timeout, redis-py sets no timer for each command.
    broker = RedisStreamBroker(W.url, max_connection_pool_size=pool, maxlen=10 * pool, socket_timeout=None)
    async with Redis.from_url(W.url, max_connections=pool, socket_timeout=None) as redis:
        loop = TaskiqLoop(redis, broker, await redis_durability(redis))
        await broker.startup()
        receiver = Receiver(broker, validate_params=False, max_async_tasks=W.in_flight, run_startup=False)
        listening = asyncio.create_task(receiver.listen(asyncio.Event()))
        await measure(loop)
        listening.cancel()
        await asyncio.wait([listening])
        await broker.shutdown()


if __name__ == "__main__":
    read_options()
    uvloop.run(main())
