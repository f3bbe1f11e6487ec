"""What follows a step."""

from typing import Literal

from msgspec import Struct


class Outcome(Struct, frozen=True, gc=False):
    """`keep` finishes a run without an expiry, and `queue` sends it to the backlog as new work."""

    kind: Literal["continue", "delay", "approval", "hand_off", "finish", "keep", "queue"]
    seconds: float | None = None
    """The delay, or the time until the first approval expires."""
    as_new: bool = False
    """After its delay, the run takes its turn in the backlog again, and does not go before other tenants' new runs."""


CONTINUE = Outcome("continue")
