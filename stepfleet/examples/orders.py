"""An order-support agent on a SQLite database, with a lookup and a refund.

Serve it with `stepfleet dev stepfleet.examples.orders:support`. The database is the file that `ORDERS_DB` names, by
default `orders.db`. If it is missing, it is made, with orders 1001 to 1040.
"""

import os
import sqlite3
from collections.abc import AsyncGenerator, Generator
from contextlib import asynccontextmanager, closing, contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

from anyio import to_thread
from msgspec import Meta

from stepfleet import Agent, Budgets, CallContext, ConfigError, ToolError, tool

OrderId = Annotated[int, Meta(ge=1, le=999_999_999)]
Cents = Annotated[int, Meta(ge=1)]

SCHEMA = (
    """CREATE TABLE orders (
        order_id INTEGER PRIMARY KEY,
        customer INTEGER NOT NULL,
        item TEXT NOT NULL,
        status TEXT NOT NULL,
        paid_cents INTEGER NOT NULL
    )""",
    """CREATE TABLE refunds (
        idempotency_key TEXT PRIMARY KEY,
        order_id INTEGER NOT NULL REFERENCES orders,
        cents INTEGER NOT NULL CHECK (cents > 0),
        run_id TEXT NOT NULL
    )""",
    "CREATE INDEX refunds_by_order ON refunds (order_id)",
)
ITEMS = (("kettle", 3900), ("desk lamp", 2450), ("backpack", 6800), ("umbrella", 1500), ("keyboard", 8900))
STATUSES = ("delivered", "shipped", "processing")


class Shop:
    """The database. Plain tools run in threads, so each call takes a connection of its own."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def transaction(self, *, writes: bool = False) -> Generator[sqlite3.Connection]:
        # The wait for a lock is shorter than the tools' timeout, since Python cannot stop a thread.
        with closing(sqlite3.connect(self.path, timeout=20, isolation_level=None)) as db, db:
            db.row_factory = sqlite3.Row
            # A writer locks before it reads, so that what it checks still holds when it writes.
            db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            yield db

    def create_if_missing(self) -> None:
        """In one transaction, since several workers may start at once."""
        with self.transaction(writes=True) as db:
            if db.execute("SELECT 1 FROM sqlite_master WHERE name = 'orders'").fetchone():
                return
            for statement in SCHEMA:
                db.execute(statement)
            for number in range(40):
                item, cents = ITEMS[number % len(ITEMS)]
                row = (1001 + number, 501 + number % 17, item, STATUSES[number % len(STATUSES)], cents)
                db.execute("INSERT INTO orders VALUES (?, ?, ?, ?, ?)", row)


@asynccontextmanager
async def open_shop() -> AsyncGenerator[Shop]:
    """Entered when a worker starts, so a bad database stops the worker and not each of its runs."""
    shop = Shop(Path(os.environ.get("ORDERS_DB") or "orders.db").absolute())
    try:
        await to_thread.run_sync(shop.create_if_missing)
    except sqlite3.Error as error:
        raise ConfigError(f"cannot use {shop.path} ({error}); set ORDERS_DB to a SQLite file or a new path") from None
    yield shop


def find_order(db: sqlite3.Connection, order_id: int) -> dict[str, Any]:
    refunded = "SELECT coalesce(sum(cents), 0) FROM refunds WHERE order_id = orders.order_id"
    row = db.execute(f"SELECT *, ({refunded}) AS refunded_cents FROM orders WHERE order_id = ?", [order_id]).fetchone()
    if row is None:
        raise ToolError(f"There is no order {order_id}.", hint="Do not guess. Ask for the number on the receipt.")
    return dict(row)


@tool(idempotent=True)
def get_order(order_id: OrderId, ctx: CallContext) -> dict[str, Any]:
    """Look up an order: its item, its status, what was paid and what has been refunded.

    Args:
        order_id: The number on the receipt.
    """
    shop: Shop = ctx.deps
    with shop.transaction() as db:
        return find_order(db, order_id)


# approval:    a person decides on this exact order and amount.
# once:        if the model asks for the same refund again in this run, it gets the first result.
# idempotent:  after a crash the call runs again with the same key, which the ledger then already holds.
@tool(approval=True, once=True, idempotent=True)
def refund_order(order_id: OrderId, cents: Cents, ctx: CallContext) -> dict[str, int]:
    """Refund all or part of a delivered order. A person approves each refund before it is paid.

    Args:
        order_id: The number on the receipt.
        cents: How much to pay back, at most what was paid less what has been refunded.
    """
    shop: Shop = ctx.deps
    with shop.transaction(writes=True) as db:
        if not db.execute("SELECT 1 FROM refunds WHERE idempotency_key = ?", [ctx.idempotency_key]).fetchone():
            check_refundable(find_order(db, order_id), cents)
            db.execute("INSERT INTO refunds VALUES (?, ?, ?, ?)", [ctx.idempotency_key, order_id, cents, ctx.run_id])
    return {"order_id": order_id, "refunded_cents": cents}


def check_refundable(order: dict[str, Any], cents: int) -> None:
    name, left = f"Order {order['order_id']}", order["paid_cents"] - order["refunded_cents"]
    if order["status"] != "delivered":
        raise ToolError(f"{name} is {order['status']}.", hint="Say that it can be refunded once it is delivered.")
    if not left:
        raise ToolError(f"{name} has been refunded in full.", hint="Say so. Nothing more can be paid.")
    if cents > left:
        raise ToolError(f"{name} has only {left} cents left to refund.", hint=f"Ask for {left} cents or fewer.")


support = Agent(
    "support",
    model="claude-sonnet-5-5",
    system=(
        "You help a shop's support staff with orders. Look an order up before you speak of it or refund it. "
        "Refund only when asked to, and never say that a refund was paid unless the tool said so. "
        "Answer in one or two plain sentences, with amounts in dollars."
    ),
    tools=[get_order, refund_order],
    budgets=Budgets(max_usd=Decimal("0.15")),
    lifespan=open_shop,
)
