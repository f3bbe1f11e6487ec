"""Commands to Redis, routed by slot and sent again after a fault. This is the only retry layer for Redis."""

import asyncio
import random
import time
from collections.abc import Callable
from typing import Any, cast

from redis import exceptions

from stepfleet.core.errors import ConfigError, QueueFull, RedisUnavailable
from stepfleet.core.text import one_line, redact
from stepfleet.queue.address import Address, Node
from stepfleet.queue.pipe import Command, NotReplicated, Pipe
from stepfleet.queue.topology import Topology

_PASSING = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.ReadOnlyError,
    exceptions.ClusterDownError,
    exceptions.TryAgainError,
    NotReplicated,
)
_PASSING_CODES = ("BUSY", "NOREPLICAS", "MISCONF")
_LOGIN = (exceptions.AuthenticationError, exceptions.AuthenticationWrongNumberOfArgsError)
_MAX_BACKOFF = 0.2


class Wire:
    """A command may run twice, when its reply is lost, so everything sent here must be safe to repeat."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.topology = Topology(address)
        self.patience = 0.0
        """How long to keep trying. It starts at zero, so that a wrong address is reported at once."""
        self.on_fault: Callable[[Exception], None] | None = None
        self._pipes: dict[tuple[Node, bool], Pipe] = {}
        self._closed = False

    async def call(self, slot: int, command: Command, *, source: bytes = b"", replicated: bool = False) -> Any:
        """`source` is the text of the script that an EVALSHA names, for a server that does not have it."""
        topology, give_up_at, backoff = self.topology, None, 0.01
        asking: Node | None = None
        while True:
            try:
                if topology.stale:
                    await topology.refresh()
                pipe = self._pipe(asking or topology.node_for(slot), replicated)
                if asking:
                    pipe.send(("ASKING",)).cancel()
                return await pipe.send(command)
            except exceptions.NoScriptError:
                command = ("EVAL", source, *command[2:])
                continue
            except exceptions.AskError as redirect:
                if self.address.mode != "cluster":
                    raise ConfigError(
                        f"{self.address.shown} is a Cluster node; start the URL with redis+cluster://"
                    ) from None
                asking = (cast("Any", redirect).host, redirect.port)
                if isinstance(redirect, exceptions.MovedError):
                    topology.moved(slot, asking)
                    asking = None
                fault, pause = redirect, backoff > 0.01
            except exceptions.RedisError as error:
                self._raise_if_lasting(error)
                topology.stale = topology.stale or not isinstance(error, exceptions.TryAgainError | NotReplicated)
                fault, pause, asking = error, True, None
            if pause:
                give_up_at = give_up_at or time.monotonic() + self.patience
                if time.monotonic() >= give_up_at:
                    raise self._unavailable(fault) from None
                if self.on_fault:
                    self.on_fault(fault)
                await asyncio.sleep(backoff * random.uniform(0.5, 1))
            backoff = min(backoff * 2, _MAX_BACKOFF)

    async def ask_each_primary(self, command: Command) -> dict[str, Any]:
        """By address, each primary's reply, or the error that it gave."""
        self.topology.stale = self.topology.stale or self.address.mode == "cluster"
        await self.call(0, ("PING",))
        nodes = self.topology.primaries
        replies = await asyncio.gather(*(self._pipe(n, False).send(command) for n in nodes), return_exceptions=True)
        return {f"{host}:{port}": reply for (host, port), reply in zip(nodes, replies, strict=True)}

    async def close(self) -> None:
        self._closed = True
        for pipe in self._pipes.values():
            await pipe.close()

    def _pipe(self, node: Node, replicated: bool) -> Pipe:
        # A WAIT holds up all that follows it, so the writes that need one have a connection of their own.
        replicas = self.address.wait_replicas if replicated else 0
        pipe = self._pipes.get((node, replicas > 0))
        if pipe is None or pipe.broken:
            if self._closed:
                raise RedisUnavailable("this connection to Redis was closed")
            pipe = self._pipes[node, replicas > 0] = Pipe(self.address.connection(node), self.address.timeout, replicas)
        return pipe

    def _raise_if_lasting(self, error: exceptions.RedisError) -> None:
        where, text = self.address.shown, one_line(redact(str(error)), 160)
        if isinstance(error, _LOGIN):
            raise RedisUnavailable(
                f"Redis at {where} refused the user name or password; "
                "put the right one in the URL (redis://USER:PASSWORD@HOST) or in STEPFLEET_REDIS_PASSWORD"
            ) from None
        if isinstance(error, exceptions.OutOfMemoryError):
            raise QueueFull(
                f"Redis at {where} is out of memory, so this was not accepted; runs in flight go on. "
                "Try again later, raise maxmemory, or shorten the workers' --retention"
            ) from None
        if isinstance(error, exceptions.NoPermissionError) or "ACL failure" in text or "can't run this" in text:
            raise RedisUnavailable(f"Redis at {where} denies this user: {text}; run `stepfleet doctor`") from None
        if not isinstance(error, _PASSING) and not text.startswith(_PASSING_CODES):
            raise RedisUnavailable(f"Redis at {where} refused a command: {text}; run `stepfleet doctor`") from error

    def _unavailable(self, error: Exception) -> RedisUnavailable:
        where, text = self.address.shown, one_line(redact(str(error)), 160).rstrip(".")
        if isinstance(error, NotReplicated):
            return RedisUnavailable(f"{where}: {text}, so a failover may lose it; send it again with the same run_id")
        return RedisUnavailable(
            f"cannot reach Redis at {where} ({text}); check --redis or STEPFLEET_REDIS, or start one: `stepfleet dev`"
        )
