"""A run's four ceilings."""

from decimal import Decimal

from msgspec import Struct
from msgspec.structs import force_setattr

from stepfleet.core.errors import ConfigError
from stepfleet.core.money import dollars

LARGEST = 2**63
"""What `sys.maxsize` becomes as a float, so that a ceiling that was accepted also reads back."""


class Budgets(Struct, frozen=True, forbid_unknown_fields=True):
    """Ceilings for one task, its wrap-up turn and lost attempts included. `None` switches one off."""

    max_steps: int | None = 12
    max_tokens: int | None = 120_000
    max_usd: Decimal | None = Decimal("0.50")
    max_seconds: float | None = 120

    def __post_init__(self) -> None:
        _check("max_steps", self.max_steps, (int,))
        _check("max_tokens", self.max_tokens, (int,))
        _check("max_seconds", self.max_seconds, (int, float))
        if self.max_seconds is not None:
            force_setattr(self, "max_seconds", float(self.max_seconds))  # As it reads back from JSON.
        if self.max_usd is not None:
            force_setattr(self, "max_usd", dollars(self.max_usd, "max_usd"))


def _check(name: str, value: float | None, types: tuple[type, ...]) -> None:
    if value is not None and (type(value) not in types or not 0 <= value <= LARGEST):
        kind = "a number" if float in types else "a whole number"
        raise ConfigError(f"{name} must be {kind}, zero or more, or None for no limit; got {value!r}")
