"""A strict stand-in for the Messages API, on loopback, with a bill of its own."""

from stepfleet.testing.stand_in.billing import Bill
from stepfleet.testing.stand_in.script import (
    Drop,
    Fault,
    FullReply,
    Hang,
    HttpError,
    RawBody,
    StandInTurn,
    StreamError,
    Truncate,
)
from stepfleet.testing.stand_in.server import Received, StandIn

__all__ = [
    "Bill",
    "Drop",
    "Fault",
    "FullReply",
    "Hang",
    "HttpError",
    "RawBody",
    "Received",
    "StandIn",
    "StandInTurn",
    "StreamError",
    "Truncate",
]
