"""What a model charges."""

from decimal import Decimal

from msgspec import Struct
from msgspec.structs import force_setattr

from stepfleet.core.money import dollars


class Price(Struct, frozen=True):
    """Dollars for a million tokens of each kind.

    A cache price left out errs high: a read costs as much as fresh input, and a write 1.25 times (five minutes)
    or twice (one hour) as much. A prompt longer than `long_after` tokens puts the whole call at the `long` price.
    """

    input: Decimal
    output: Decimal
    cache_read: Decimal | None = None
    cache_write: Decimal | None = None
    cache_write_1h: Decimal | None = None
    web_search: Decimal | None = None
    """Dollars for one search."""
    long_after: int | None = None
    long: "Price | None" = None

    def __post_init__(self) -> None:
        for name in ("input", "output", "cache_read", "cache_write", "cache_write_1h", "web_search"):
            if (value := getattr(self, name)) is not None:
                force_setattr(self, name, dollars(value, f"Price.{name}"))
