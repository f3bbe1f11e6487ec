"""Dollars: `Decimal` in Python, whole billionths in Redis."""

from decimal import Decimal, InvalidOperation
from math import ceil

from stepfleet.core.errors import ConfigError

ZERO = Decimal(0)
NANOS_PER_USD = 1_000_000_000


def dollars(value: Decimal | float | str, name: str, error: type[Exception] = ConfigError) -> Decimal:
    """`value` as an exact amount. A float is read as it was typed, so 0.1 is one tenth."""
    try:
        amount = Decimal(str(value))
        if amount.is_finite() and amount >= 0:
            return amount
    except InvalidOperation:
        pass
    raise error(f"{name} must be an amount of dollars, zero or more, such as 0.50; got {value!r}")


def to_nanos(usd: Decimal) -> int:
    return ceil(usd * NANOS_PER_USD)


def from_nanos(nanos: int) -> Decimal:
    return Decimal(nanos) / NANOS_PER_USD


def show_usd(usd: Decimal) -> str:
    """`$0.50` or `$0.0008`: two decimals at least, six at most."""
    whole, _, fraction = f"{usd:,.6f}".partition(".")
    return f"${whole}.{fraction.rstrip('0').ljust(2, '0')}"
