"""Filling free slots: continuing steps before new runs, and each lane in turn."""

import asyncio
from collections.abc import Callable

from stepfleet.queue.consumer import Consumer, LaneState
from stepfleet.queue.keys import Lane
from stepfleet.worker.slots import Slots

_BATCH = 32
"""The most taken from one lane at once, so that a burst is shared among the workers."""
_STARVED_SECONDS = 0.25


class Fetcher:
    """Reads only lanes that may have work, and never more than there are free slots, so nothing waits in a worker.

    A blocking XREADGROUP could do neither: it needs a connection for each Cluster slot, and each would deliver.
    """

    def __init__(self, consumer: Consumer, room_for_new_runs: Callable[[str], int | None]) -> None:
        self._consumer = consumer
        self._room_for_new_runs = room_for_new_runs
        self._with_steps: dict[Lane, None] = {}
        self._with_new: dict[Lane, None] = {}
        self._starved: set[Lane] = set()
        self._taking: dict[Lane, int] = {}
        self._news = asyncio.Event()
        self._is_stopping = False

    def wants_next(self, lane: Lane) -> bool:
        """Whether a slot should stay in its lane. Within a lane, the stream's order decides who goes next."""
        return not self._is_stopping and (not self._starved or lane in self._starved)

    def hear(self, lane: Lane, message: bytes) -> None:
        if message != b"new":
            self._with_steps[lane] = None
        if message != b"step":
            self._with_new[lane] = None
        self._news.set()

    def learn(self, lane: Lane, state: LaneState) -> None:
        if state.oldest_step_seconds > _STARVED_SECONDS:
            self._starved.add(lane)
        else:
            self._starved.discard(lane)
        if state.steps_waiting:
            self.hear(lane, b"step")
        if state.has_new:
            self.hear(lane, b"new")

    def wake(self) -> None:
        self._news.set()

    def stop(self) -> None:
        self._is_stopping = True
        self._news.set()

    async def run(self, slots: Slots) -> None:
        """Returns after `stop`, once what it has asked for is in a slot."""
        async with asyncio.TaskGroup() as takes:
            while not self._is_stopping:
                self._news.clear()
                self._ask(takes, slots, self._with_steps, lambda _: 0)
                self._ask(takes, slots, self._with_new, self._room_for_new_runs)
                await self._news.wait()

    def _ask(
        self, takes: asyncio.TaskGroup, slots: Slots, lanes: dict[Lane, None], room: Callable[[str], int | None]
    ) -> None:
        # Each lane is asked by a task of its own, so that one Cluster node that is down holds up no other.
        free = slots.free - sum(self._taking.values())
        ready = [lane for lane in lanes if lane not in self._taking] if free > 0 else []
        for lane in ready:
            count = min(free, _BATCH, -(-slots.free // len(ready)))
            new_count = room(lane.agent)
            if lanes is self._with_new and new_count is not None:
                count = min(count, new_count)
            if count > 0:
                del lanes[lane]  # If it has more, it goes to the back.
                free -= count
                self._taking[lane] = count
                takes.create_task(self._take(slots, lane, count, count if new_count is None else new_count))

    async def _take(self, slots: Slots, lane: Lane, count: int, new_count: int) -> None:
        try:
            taken = await self._consumer.take(lane, count, new_count)
        finally:
            del self._taking[lane]
            self._news.set()
        for delivery in taken.deliveries:
            slots.fill(delivery)
        if taken.more_steps:
            self._with_steps[lane] = None
        else:
            self._starved.discard(lane)
        if taken.more_new:
            self._with_new.setdefault(lane)
