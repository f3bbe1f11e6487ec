"""The floor: claim, save and commit under lease tokens, with no guards, trace, events, metrics or recovery.

The commands of one turn of the event loop go out as one pipeline, and a claim fetches only what this worker has not
seen of the log.
"""

import asyncio
import os

import hiredis
import uvloop
from msgspec import json
from redis.asyncio import Redis
from stores import redis_bytes, redis_durability
from workload import FIRST_MESSAGE, W, calls_in, measure, model_message, outputs_in, read_options, results_message

NEXT, NEW, GROUP = b"next", b"new", b"workers"

# KEYS: run, log, stream. ARGV: run id, head, first message.
SUBMIT = """#!lua
if redis.call('EXISTS', KEYS[1]) == 1 then return 0 end
redis.call('HSET', KEYS[1], 'step', 0, 'head', ARGV[2])
redis.call('RPUSH', KEYS[2], ARGV[3])
redis.call('XADD', KEYS[3], '*', 'run', ARGV[1], 'step', 0)
return 1
"""
# KEYS: run, log. ARGV: step, token, how many messages the worker holds.
CLAIM = """#!lua
local run = redis.call('HMGET', KEYS[1], 'step', 'head')
if run[1] ~= ARGV[1] then return 0 end
redis.call('HSET', KEYS[1], 'token', ARGV[2])
return {run[2], redis.call('LRANGE', KEYS[2], ARGV[3], -1)}
"""
# KEYS: run, log. ARGV: token, head, reply.
SAVE = """#!lua
if redis.call('HGET', KEYS[1], 'token') ~= ARGV[1] then return 0 end
redis.call('RPUSH', KEYS[2], ARGV[3])
redis.call('HSET', KEYS[1], 'head', ARGV[2])
return 1
"""
# KEYS: run, log, the entry's stream, the stream of next steps. ARGV: token, head, message, entry, run id, next step.
COMMIT = """#!lua
if redis.call('HGET', KEYS[1], 'token') ~= ARGV[1] then return 0 end
redis.call('RPUSH', KEYS[2], ARGV[3])
redis.call('HSET', KEYS[1], 'head', ARGV[2], 'step', ARGV[6], 'token', '')
redis.call('XACK', KEYS[3], 'workers', ARGV[4])
redis.call('XDEL', KEYS[3], ARGV[4])
if ARGV[6] ~= 'done' then redis.call('XADD', KEYS[4], '*', 'run', ARGV[5], 'step', ARGV[6]) end
return 1
"""


class Batcher:
    """One redis-py connection. Whatever is asked during a turn of the loop is written at once."""

    def __init__(self, connection) -> None:
        self._connection = connection
        self._commands: list[bytes] = []
        self._futures: list[asyncio.Future] = []
        self._flusher: asyncio.Task | None = None

    def ask(self, *command: bytes | str | int) -> asyncio.Future:
        future = asyncio.get_running_loop().create_future()
        self._commands.append(hiredis.pack_command(command))
        self._futures.append(future)
        self._flusher = self._flusher or asyncio.create_task(self._flush())
        return future

    async def _flush(self) -> None:
        while self._commands:
            commands, futures, self._commands, self._futures = self._commands, self._futures, [], []
            await self._connection.send_packed_command(b"".join(commands), check_health=False)
            for future in futures:
                try:
                    future.set_result(await self._connection.read_response())
                except Exception as error:
                    future.set_exception(error)
        self._flusher = None


class Floor:
    async def open(self, redis: Redis) -> None:
        self.redis = redis
        self.durability = await redis_durability(redis)
        self.ask = Batcher(await redis.connection_pool.get_connection()).ask
        self.sha = {script: await redis.script_load(script) for script in (SUBMIT, CLAIM, SAVE, COMMIT)}
        self.logs: dict[bytes, list[bytes]] = {}
        for stream in (NEXT, NEW):
            await redis.xgroup_create(stream, GROUP, "0", mkstream=True)

    def call(self, script: str, keys: int, *arguments: bytes | int) -> asyncio.Future:
        return self.ask("EVALSHA", self.sha[script], keys, *arguments)

    async def run_all(self, run_ids: list[str]) -> None:
        head, first = json.encode({"steps": 0}), json.encode(FIRST_MESSAGE)
        ids = [run_id.encode() for run_id in run_ids]
        await asyncio.gather(
            *(self.call(SUBMIT, 3, b"run:" + id_, b"log:" + id_, NEW, id_, head, first) for id_ in ids)
        )
        self.unfinished, self.free, self.freed = len(ids), W.in_flight, asyncio.Event()
        async with asyncio.TaskGroup() as steps:
            while self.unfinished:
                self.freed.clear()
                # New runs get only the slots that no continuing run is about to need.
                for stream, count in ((NEXT, self.free), (NEW, W.in_flight - len(self.logs))):
                    for entry, (_, run_id, _, step) in await self.read(stream, min(count, self.free)):
                        self.free -= 1
                        steps.create_task(self.step(stream, entry, run_id, step, self.logs.setdefault(run_id, [])))
                await self.freed.wait()

    async def read(self, stream: bytes, count: int) -> list:
        reply = count and await self.ask("XREADGROUP", "GROUP", GROUP, "worker", "COUNT", count, "STREAMS", stream, ">")
        return reply[0][1] if reply else []

    async def step(self, stream: bytes, entry: bytes, run_id: bytes, step: bytes, log: list[bytes]) -> None:
        keys, token = (b"run:" + run_id, b"log:" + run_id), os.urandom(8)
        stored_head, unseen = await self.call(CLAIM, 2, *keys, step, token, len(log))
        log += unseen
        state = json.decode(stored_head)
        reply = model_message(state["steps"])
        state["steps"] += 1
        head, message, calls = json.encode(state), json.encode(reply), calls_in(reply)
        if calls:
            if not await self.call(SAVE, 2, *keys, token, head, message):
                raise RuntimeError("a lease was lost")
            log.append(message)
            message = json.encode(await results_message(calls))
        following = state["steps"] if calls else b"done"
        if not await self.call(COMMIT, 4, *keys, stream, NEXT, token, head, message, entry, run_id, following):
            raise RuntimeError("a lease was lost")
        log.append(message)
        if not calls:
            del self.logs[run_id]
            self.unfinished -= 1
        self.free += 1
        self.freed.set()

    async def stored_outputs(self, run_id: str) -> list[str]:
        return outputs_in(map(json.decode, await self.redis.lrange(f"log:{run_id}", 0, -1)))

    async def stored_bytes(self) -> int:
        return await redis_bytes(self.redis)


async def main() -> None:
    async with Redis.from_url(W.url, protocol=2, socket_timeout=None) as redis:
        floor = Floor()
        await floor.open(redis)
        await measure(floor)


if __name__ == "__main__":
    read_options()
    uvloop.run(main())
