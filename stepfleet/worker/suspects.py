"""Keeping a run that kills its workers away from the runs that only shared a worker with it.

A crash counts against every run on the dead worker. After two, runs are tried in small groups; after three, one at a
time. An innocent run then gets through, and only the culprit uses up its tries. A commit clears the count.
"""

import asyncio

MAX_TRIES = 5
UNSUSPECTED = 1
"""Crashes that a run can have with no limit on its company: one worker's death is routine."""


class Suspects:
    def __init__(self, concurrency: int) -> None:
        self._few = asyncio.Semaphore(max(1, concurrency // 8))
        self._alone = asyncio.Semaphore(1)

    def room_for(self, crashes: int) -> asyncio.Semaphore:
        return self._few if crashes == UNSUSPECTED + 1 else self._alone
