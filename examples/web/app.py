"""A chat service in front of a fleet: `uvicorn examples.web.app:app`, with STEPFLEET_REDIS set.

It holds no state, so any number of copies can serve one conversation. It has no login: before you expose it, take the
tenant and the approver from your own session, and check that a run is the caller's.
"""

from collections.abc import AsyncIterable
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Depends, FastAPI, Header, Request, Response
from fastapi.responses import JSONResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel

from stepfleet import Client, InvalidInput, Run, RunNotFound, StepfleetError, WrongState

STATUS = {InvalidInput: 422, RunNotFound: 404, WrongState: 409}


class Message(BaseModel):
    text: str
    id: str | None = None
    """Chosen by the page, so that sending it again after a timeout does nothing twice."""


class Decision(BaseModel):
    approved: bool
    by: str
    reason: str = ""


@asynccontextmanager
async def lifespan(app: FastAPI):
    async with Client() as app.state.fleet:
        yield


app = FastAPI(lifespan=lifespan)


@app.exception_handler(StepfleetError)
async def explain(request: Request, error: StepfleetError) -> Response:
    return JSONResponse({"detail": str(error)}, STATUS.get(type(error), 503))


@app.post("/runs", status_code=202)
async def start(message: Message):
    return {"run_id": await app.state.fleet.submit("shop", message.text, run_id=message.id, stream_text=True)}


async def existing_run(run_id: str) -> Run:
    return await app.state.fleet.get(run_id)


@app.get("/runs/{run_id}")
async def show(run: Annotated[Run, Depends(existing_run)]):
    return Response(run.to_json(), media_type="application/json")


@app.get("/runs/{run_id}/events", response_class=EventSourceResponse)
async def events(
    run: Annotated[Run, Depends(existing_run)], last_event_id: Annotated[int, Header(ge=0)] = 0
) -> AsyncIterable[ServerSentEvent]:
    """A browser that loses the connection comes back with Last-Event-ID, and so sees each event once."""
    async for event in app.state.fleet.events(run.id, after=last_event_id):
        yield ServerSentEvent(id=str(event.id), event=event.type, raw_data=event.to_json())


@app.post("/runs/{run_id}/approvals/{pending_id}", status_code=204)
async def decide(run_id: str, pending_id: str, decision: Decision) -> None:
    send = app.state.fleet.approve if decision.approved else app.state.fleet.deny
    await send(run_id, pending_id, by=decision.by, reason=decision.reason)


@app.post("/runs/{run_id}/messages", status_code=204)
async def follow_up(run_id: str, message: Message) -> None:
    await app.state.fleet.follow_up(run_id, message.text, message_id=message.id)
