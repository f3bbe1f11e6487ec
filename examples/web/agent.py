"""The agent behind the web service. Only workers import it: `stepfleet worker examples.web.agent:shop`."""

from stepfleet import Agent, CallContext, ToolError, tool

ORDERS = {1002: {"item": "kettle", "status": "delivered", "usd": 40}}


@tool(idempotent=True)
async def get_order(order_id: int) -> dict:
    """Look up an order by its number."""
    if order_id not in ORDERS:
        raise ToolError(f"there is no order {order_id}", hint="Ask the customer to check the number.")
    return ORDERS[order_id]


@tool(approval=True, once=True)
async def refund(order_id: int, ctx: CallContext) -> str:
    """Refund an order in full."""
    order = await get_order(order_id)
    # No money moves here. A real one passes ctx.idempotency_key to the payment provider.
    return f"Refunded ${order['usd']}, reference {ctx.idempotency_key}."


shop = Agent("shop", model="claude-sonnet-5-5", system="You help with orders.", tools=[get_order, refund])
