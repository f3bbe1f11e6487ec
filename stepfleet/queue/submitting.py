"""Storing new runs."""

import logging

from stepfleet.core.errors import QueueFull
from stepfleet.core.head import FORMAT_VERSION
from stepfleet.core.thread import Thread
from stepfleet.queue.checkpoint import Changes
from stepfleet.queue.store import Store

log = logging.getLogger("stepfleet")


async def submit(store: Store, thread: Thread, *, delay: float = 0, priority: int = 0, max_backlog: int | None) -> bool:
    """Returns whether the run is new. With no `max_backlog`, even a full server takes it, so chains can drain."""
    head = thread.head
    lane = store.lane(head.agent, store.partition(head.run_id).index)
    (encoded, _, _), records, _ = Changes(thread, is_stored=False).take()
    lane_limit = 2**53 if max_backlog is None else -(-max_backlog // len(store.partitions))
    args = (head.run_id, head.agent, lane.channel, FORMAT_VERSION, encoded, priority, head.tenant or "")
    verdict, *stored = await store.run(
        "submit",
        lane,
        *(*args, round(delay * 1000), lane_limit, *records),
        run_keys=lane.run_keys(head.run_id),
        when_full="run" if max_backlog is None else "",
        replicated=True,
    )
    if verdict == b"full":
        raise QueueFull(
            f"agent {head.agent}'s backlog is at its limit of {max_backlog:,} runs, so this was not accepted; "
            "add workers, or try again later"
        )
    if verdict == b"exists" and stored[1] != records[0]:
        log.warning("run %r already exists with another task, and is left as it is; use a new run_id", head.run_id)
    return verdict == b"created" or stored[0] == encoded  # The same head is this very command, sent twice.
