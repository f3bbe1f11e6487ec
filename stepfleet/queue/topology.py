"""Which server holds a hash slot."""

import asyncio
from collections.abc import Callable
from typing import Any

from redis import exceptions

from stepfleet.core.errors import ConfigError
from stepfleet.queue.address import Address, Node
from stepfleet.queue.pipe import Command, Pipe

_SLOTS = 16384


class Topology:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._ranges: list[tuple[int, int, Node]] = []
        self._by_slot: dict[int, Node] = {}
        self._lock = asyncio.Lock()
        self.stale = True

    @property
    def primaries(self) -> list[Node]:
        return sorted({node for _, _, node in self._ranges})

    def node_for(self, slot: int) -> Node:
        if (node := self._by_slot.get(slot)) is None:
            node = next((node for first, last, node in self._ranges if first <= slot <= last), None)
            if node is None:
                raise exceptions.ConnectionError(f"no node of the cluster serves slot {slot}")
            self._by_slot[slot] = node
        return node

    def moved(self, slot: int, node: Node) -> None:
        self._by_slot[slot] = node

    async def refresh(self) -> None:
        async with self._lock:
            if not self.stale:  # Whoever held the lock has just done it.
                return
            address = self._address
            if address.mode == "cluster":
                self._ranges = await self._ask([*self.primaries, *address.nodes], ("CLUSTER", "SLOTS"), _cluster_ranges)
            elif address.mode == "sentinel":
                command = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", address.service)
                self._ranges = await self._ask(address.nodes, command, self._sentinel_range)
            else:
                self._ranges = [(0, _SLOTS, address.nodes[0])]
            self._by_slot = {}
            self.stale = False

    async def _ask(
        self, nodes: list[Node], command: Command, read: Callable[[Any, Node], list[tuple[int, int, Node]]]
    ) -> list[tuple[int, int, Node]]:
        failure: Exception = exceptions.ConnectionError("no server to ask")
        for node in dict.fromkeys(nodes):
            connection = self._address.connection(node, to_sentinel=self._address.mode == "sentinel")
            pipe = Pipe(connection, min(self._address.timeout, 2))
            try:
                return read(await pipe.send(command), node)
            except (exceptions.ConnectionError, exceptions.TimeoutError, exceptions.NoPermissionError) as error:
                failure = error
            except exceptions.ResponseError as error:
                raise ConfigError(
                    f"{node[0]}:{node[1]} is not a {self._address.mode} server ({error}); check the URL's scheme"
                ) from None
            finally:
                await pipe.close()
        raise failure

    def _sentinel_range(self, reply: Any, _: Node) -> list[tuple[int, int, Node]]:
        if not reply:
            raise ConfigError(f"the sentinels know no primary named {self._address.service!r}; check the URL's path")
        return [(0, _SLOTS, (reply[0].decode(), int(reply[1])))]


def _cluster_ranges(reply: Any, asked: Node) -> list[tuple[int, int, Node]]:
    # A node that does not know its own address reports an empty one.
    return [(first, last, ((host or b"").decode() or asked[0], port)) for first, last, (host, port, *_), *_ in reply]
