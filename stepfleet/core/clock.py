"""A run's clock: it runs from the first step, except while the run waits for a person."""

from stepfleet.core.head import Head


def keep_time(head: Head, now: float) -> None:
    if head.clock_at is not None and now > head.clock_at:
        head.usage.seconds = round(head.usage.seconds + now - head.clock_at, 4)
        head.clock_at = now


def start_clock(head: Head, now: float) -> None:
    keep_time(head, now)
    if head.clock_at is None:
        head.clock_at = now


def stop_clock(head: Head, now: float) -> None:
    keep_time(head, now)
    head.clock_at = None
