"""A worker's slots. Each claims a delivery, and takes the run's steps for as long as its lease carries over."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from stepfleet.core.errors import StepfleetError, UnreadableCheckpoint
from stepfleet.core.outcome import Outcome
from stepfleet.core.text import describe, one_line
from stepfleet.queue.consumer import Consumer
from stepfleet.queue.keys import Lane
from stepfleet.queue.lease import Delivery, Lease, LeaseLost, StoredPrompt
from stepfleet.queue.pausing import count_trip
from stepfleet.worker.fleet_journal import Fleet, FleetJournal
from stepfleet.worker.journal import Journal
from stepfleet.worker.logs import current_run
from stepfleet.worker.metrics import WorkerMetrics
from stepfleet.worker.runtime import Runtime
from stepfleet.worker.suspects import MAX_TRIES, UNSUSPECTED, Suspects

log = logging.getLogger("stepfleet")
StepFunction = Callable[[Runtime, Journal], Awaitable[Outcome]]


class Slot:
    __slots__ = ("is_lost", "journal", "lease", "task")
    task: asyncio.Task[None]

    def __init__(self, lease: Lease) -> None:
        self.lease = lease
        self.journal: FleetJournal | None = None
        self.is_lost = False


class Slots:
    def __init__(
        self,
        size: int,
        step: StepFunction,
        runtimes: Mapping[str, Runtime],
        consumer: Consumer,
        fleet: Fleet,
        metrics: WorkerMetrics,
        on_leave: Callable[[Lane, Outcome | None], None],
    ) -> None:
        self.size = size
        self.busy: set[Slot] = set()
        self.is_draining = False
        self._step = step
        self._runtimes = runtimes
        self._prompts = {name: StoredPrompt(runtime.prompt) for name, runtime in runtimes.items()}
        self._consumer = consumer
        self._fleet = fleet
        self._metrics = metrics
        self._on_leave = on_leave
        self._suspects = Suspects(size)

    @property
    def free(self) -> int:
        return self.size - len(self.busy)

    def fill(self, delivery: Delivery) -> None:
        consumer = self._consumer
        slot = Slot(Lease(consumer.store, consumer.name, delivery, consumer.lease))
        slot.task = asyncio.create_task(self._serve(slot))
        self.busy.add(slot)

    def hear(self, slot: Slot, verdict: bytes) -> None:
        """The heartbeat's word on a lease."""
        if not slot.lease.is_held or slot not in self.busy:
            return
        if verdict == b"cancelled" and slot.journal:
            slot.journal.cancel()
        elif verdict == b"lost" and not slot.is_lost:
            slot.is_lost = True
            slot.task.cancel()

    async def finish(self) -> None:
        while self.busy:
            await asyncio.wait([slot.task for slot in self.busy])

    async def hand_back(self) -> None:
        """Stop the steps that are under way, and give them to other workers at no cost in tries."""
        slots = list(self.busy)
        for slot in slots:
            slot.task.cancel()
        if slots:
            log.warning("worker.handing_back", extra={"steps": len(slots)})
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await asyncio.wait([slot.task for slot in slots])
            with suppress(TimeoutError, StepfleetError):  # Then the leases run out instead.
                async with asyncio.timeout(3):
                    await asyncio.gather(*(s.lease.release("its worker was shut down", failed=False) for s in slots))

    async def _serve(self, slot: Slot) -> None:
        lease, outcome = slot.lease, None
        agent = lease.lane.agent
        current_run.set((agent, lease.delivery.run_id))
        try:
            outcome = await self._claim_and_work(slot)
        except LeaseLost:
            self._metrics.refused_write(agent)
            log.warning("step.write_refused")
        except asyncio.CancelledError:
            if not slot.is_lost:
                raise
            self._metrics.lease_lost(agent)
            log.warning("step.lease_lost")
        except Exception as error:
            log.exception("step.failed")
            with suppress(StepfleetError):  # Then the lease runs out instead.
                await self._give_up(lease, error)
        finally:
            self.busy.discard(slot)
        if lease.next_delivery:
            self.fill(lease.next_delivery)
        self._on_leave(lease.lane, outcome)

    async def _claim_and_work(self, slot: Slot) -> Outcome | None:
        lease = slot.lease
        prompt = self._prompts[lease.lane.agent]
        verdict = await lease.claim(prompt, UNSUSPECTED)
        if verdict == "suspect":
            # It waits without the lease, so that another death of this worker does not count against it.
            async with self._suspects.room_for(lease.crashes):
                if self.is_draining:
                    return await lease.release("", failed=False)
                return await self._work(slot) if await lease.claim(prompt, lease.crashes) == "claimed" else None
        if verdict == "newer":
            log.warning("step.left_for_newer_worker")
        return await self._work(slot) if verdict == "claimed" else None

    async def _work(self, slot: Slot) -> Outcome | None:
        lease, store = slot.lease, self._fleet.store
        runtime = self._runtimes[lease.lane.agent]
        self._metrics.queue_wait(runtime.agent.name, max(0.0, store.now() - lease.delivery.since))
        if lease.crashes > MAX_TRIES:
            log.error("run.set_aside", extra={"detail": lease.interrupted})
            return await lease.set_aside(f"its step failed on every try; the last time, {lease.interrupted}")
        head = lease.thread.head
        if lease.interrupted and lease.capped:
            await self._fleet.admission.settle_predecessor(head)
        slot.journal = journal = FleetJournal(self._fleet, lease)
        while True:
            was_closed = head.breaker is None
            outcome = await self._step(runtime, journal)
            if was_closed and head.breaker and (breaker := runtime.agent.breaker):
                trip = f"{head.nonce}:{len(lease.thread.trace)}"
                if await count_trip(store, head.agent, breaker, trip):
                    log.error("agent.breaker_opened", extra={"trips": breaker.trips, "hold": breaker.hold})
            if not lease.is_held:
                return outcome

    async def _give_up(self, lease: Lease, error: Exception) -> None:
        if isinstance(error, UnreadableCheckpoint):
            await lease.set_aside(one_line(str(error)))
        else:
            await lease.release(f"it raised {one_line(describe(error))}", failed=True)
