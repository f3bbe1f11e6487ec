"""A TCP proxy that breaks connections on request."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from threading import Event
from typing import Self

from anyio.from_thread import start_blocking_portal

from stepfleet.core.errors import ConfigError
from stepfleet.testing.server import HOST, LocalServer

_CHUNK = 65536


@dataclass
class _Trap:
    needle: bytes
    sprung: Event = field(default_factory=Event)


@dataclass(eq=False)
class _Link:
    """One client's connection and the proxy's own connection to the server."""

    writers: list[asyncio.StreamWriter]
    recent: bytes = b""  # The end of the unanswered request, as a needle may straddle two reads.
    trap: _Trap | None = None

    def cut(self) -> None:
        for writer in self.writers:
            writer.transport.abort()


class FaultProxy:
    """Stands between clients and `server`, in a thread of its own. Use it in a `with` block and connect to `url`."""

    def __init__(self, server: LocalServer) -> None:
        self.server = server
        self.port = 0
        self._links: set[_Link] = set()
        self._traps: list[_Trap] = []
        self._refusing = False
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._portal = stack.enter_context(start_blocking_portal())
            listening = stack.enter_context(socket.create_server((HOST, 0)))
            self.port = listening.getsockname()[1]
            listener = self._portal.call(lambda: asyncio.start_server(self._serve, sock=listening))
            stack.callback(self.refuse)
            stack.callback(self._portal.call, listener.close)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def url(self) -> str:
        return self.server.url_at(self.port)

    def drop_connections(self) -> None:
        """Cut every open connection. New ones are accepted."""
        self._portal.call(self._cut_all)

    def drop_next_reply(self, containing: bytes = b"") -> Event:
        """Forward the next request that contains these bytes, then cut its connection in place of the reply.

        The server has acted and the client cannot know. The event returned is set once that has happened.
        """
        if containing and self.server.tls:
            raise ConfigError("the proxy cannot read requests under TLS: use a server with tls=False")
        trap = _Trap(containing)
        self._portal.call(self._traps.append, trap)
        return trap.sprung

    def refuse(self, refusing: bool = True) -> None:
        """Begin or end an outage: open connections are cut, and so is each new one."""
        self._refusing = refusing
        if refusing:
            self.drop_connections()

    def _cut_all(self) -> None:
        for link in self._links:
            link.cut()

    async def _serve(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        link = _Link([to_client])
        self._links.add(link)
        try:
            # Cancellation is the proxy closing. Python 3.11 logs an error for a handler that ends cancelled.
            with suppress(OSError, asyncio.CancelledError):
                if self._refusing:
                    return
                from_server, to_server = await asyncio.open_connection(HOST, self.server.port)
                link.writers.append(to_server)
                await asyncio.gather(
                    _pump(link, from_client, to_server, self._pass_request),
                    _pump(link, from_server, to_client, self._pass_reply),
                )
        finally:
            self._links.discard(link)
            for writer in link.writers:
                writer.close()

    def _pass_request(self, link: _Link, data: bytes) -> bool:
        seen = link.recent + data
        link.recent = seen[-_CHUNK:]
        if link.trap is None and (trap := next((trap for trap in self._traps if trap.needle in seen), None)):
            self._traps.remove(trap)
            link.trap = trap
        return True

    def _pass_reply(self, link: _Link, _: bytes) -> bool:
        link.recent = b""
        if link.trap:
            link.trap.sprung.set()
        return link.trap is None


async def _pump(
    link: _Link, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, passes: Callable[[_Link, bytes], bool]
) -> None:
    with suppress(OSError):
        while (data := await reader.read(_CHUNK)) and passes(link, data):
            writer.write(data)
            await writer.drain()
    for each in link.writers:
        each.close()
