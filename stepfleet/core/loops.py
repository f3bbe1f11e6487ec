"""The loop detector's dials, and what it keeps in the checkpoint."""

from msgspec import Struct


class LoopDetector(Struct, frozen=True):
    warn_at: int | None = 2
    stop_at: int | None = 3


class LoopState(Struct, omit_defaults=True):
    looping: bool = False
    """The run was warned and has shown no progress since. A budget stop then counts as a loop."""
