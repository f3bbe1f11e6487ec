"""Options and value types that several commands share."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])
_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def duration(text: str | float) -> float:
    if not (found := re.fullmatch(r"(\d{1,10}(?:\.\d*)?|\.\d+)([smhdw]?)", str(text).strip())):
        raise ValueError(f"{text!r} is not a duration; write seconds, or a number with a unit: 90, 15m, 1h, 7d")
    return float(found[1]) * _UNITS[found[2]]


# The client reads these two variables itself, so that a namespace in the URL wins here as it does in Python.
connection = together(
    click.option("--redis", metavar="URL", help="[env var: STEPFLEET_REDIS; default: redis://localhost:6379]"),
    click.option("--namespace", metavar="NAME", help="[env var: STEPFLEET_NAMESPACE; default: stepfleet]"),
)
