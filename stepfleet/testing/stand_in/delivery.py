"""A reply or a fault, put on the wire."""

import asyncio
from contextlib import suppress
from secrets import token_hex
from typing import Any

from aiohttp import web

from stepfleet.testing.stand_in.reply import Draft, encode, encode_event, error_body, events
from stepfleet.testing.stand_in.script import Drop, Hang, HttpError, Lost, RawBody, StreamError, Truncate


def send_error(error: HttpError) -> web.Response:
    request_id = f"req_{token_hex(8)}"
    return web.Response(
        status=error.status,
        body=encode(error_body(error) | {"request_id": request_id}),
        content_type="application/json",
        headers={"request-id": request_id, **error.headers},
    )


async def send_json(request: web.BaseRequest, value: Any, fault: Lost | None) -> web.StreamResponse:
    body = encode(value)
    match fault:
        case Hang():
            await asyncio.Event().wait()
        case RawBody():
            return web.Response(body=fault.body, content_type=fault.content_type)
        case Drop():
            _cut(request)
        case Truncate():
            body = body[: len(body) // 2]
        case StreamError():
            body = encode(error_body(HttpError(200, fault.type)))
        case _:
            pass
    return web.Response(body=body, content_type="application/json")


async def send_stream(request: web.BaseRequest, draft: Draft, fault: Lost | None) -> web.StreamResponse:
    if isinstance(fault, Hang | RawBody):
        return await send_json(request, None, fault)
    chunks = [encode_event(event) for event in events(draft)]
    if fault is not None:
        del chunks[max(1, len(chunks) * 2 // 3) :]
    if isinstance(fault, StreamError):
        chunks.append(encode_event(error_body(HttpError(200, fault.type))))
    response = web.StreamResponse(headers={"content-type": "text/event-stream"})
    with suppress(ConnectionError):  # The client has gone, and has been billed all the same.
        await response.prepare(request)
        await response.write(b"".join(chunks))
    if isinstance(fault, Drop):
        _cut(request)
    return response


def _cut(request: web.BaseRequest) -> None:
    if request.transport is not None:
        request.transport.close()
