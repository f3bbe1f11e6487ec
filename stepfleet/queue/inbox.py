"""The inbox: a stream to which a producer in any language adds runs as JSON."""

import asyncio
from typing import Any

from msgspec import MsgspecError, json

from stepfleet.core.errors import QueueFull
from stepfleet.core.limits import MAX_BACKLOG
from stepfleet.core.submission import Submission
from stepfleet.core.text import one_line
from stepfleet.queue.store import Store, fields
from stepfleet.queue.submitting import submit

_BATCH = 200


async def drain_inbox(store: Store, worker: str) -> list[str]:
    """Submit the entries that wait, and return why each malformed one was set aside.

    An entry is deleted only after its run is stored, and always gives the same run id, so none is lost or doubled.
    """
    reasons: list[str] = []
    while entries := await store.run("read_inbox", store.control, worker, _BATCH):
        outcomes = await asyncio.gather(*(_accept(store, *entry) for entry in entries))
        reasons += filter(None, outcomes)
        if None in outcomes:
            break
    return reasons


async def _accept(store: Store, entry: bytes, flat: Any) -> str | None:
    """Returns why the entry was set aside, nothing if it was accepted, or `None` if it must wait for room."""
    control = store.control
    try:
        if (document := fields(flat).get("json")) is None:
            raise ValueError("the entry has no field named json")
        submission = json.decode(document, type=Submission)
    except (MsgspecError, ValueError, RecursionError) as error:
        reason = one_line(str(error), 500)
        await store.run("reject_inbox", control, entry, reason)
        return reason
    submission.run_id = submission.run_id or f"inbox-{entry.decode()}"
    thread = submission.new_thread(store.now())
    try:
        await submit(store, thread, delay=submission.delay, priority=submission.priority, max_backlog=MAX_BACKLOG)
    except QueueFull:
        return None
    await store.call(control, "XDEL", control.keys["inbox"], entry)
    return ""
