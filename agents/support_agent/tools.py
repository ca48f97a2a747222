"""The support agent's tools. The rules about money are here and in `orders`, not in a prompt."""

import asyncio
from typing import Annotated, Any

from google.adk.tools import ToolContext
from pydantic import AfterValidator

from adk_longrun import CheckIns, Job, Jobs, ask_agent, long_running, person_task

from . import backend, orders

OrderId = Annotated[str, AfterValidator(orders.clean_id)]


@long_running(
    check_ins=CheckIns(every=5, backoff=1),
    deadline_seconds=900,
    restartable=True,
    hint="Verification takes 3 to 5 seconds. Beyond 30, the backend may be in trouble.",
)
async def verify_order(order_id: OrderId, job: Job) -> str:
    """Have the verification agent check whether an order may be refunded."""
    return await ask_agent(backend.verifier, f"Verify order {order_id}.", job)


@person_task(choices=["approve", "deny"], expires_seconds=600, default="deny", check_ins=None)
def ask_supervisor(order_id: OrderId, reason: str) -> str:
    """Ask a human supervisor to approve a refund without verification. Get the user's yes first."""
    return f"Approve a refund of order {order_id}? The agent's reason: {reason}"


async def refund_order(order_id: str, tool_context: ToolContext) -> dict[str, Any]:
    """Refund an order. It works once, and only after verification or a supervisor's approval."""
    order_id = orders.clean_id(order_id)
    approved = any(
        job["name"] == "ask_supervisor"
        and job["args"]["order_id"] == order_id
        and job.get("result", {}).get("answer") == "approve"
        for job in await Jobs(tool_context).list(finished=None)
    )
    return await asyncio.to_thread(orders.refund, order_id, approved)


async def open_ticket(order_id: str, summary: str) -> dict[str, Any]:
    """Record a ticket, so that a person follows up on a refund that cannot be handled now."""
    return {
        "ticket": await asyncio.to_thread(orders.open_ticket, orders.clean_id(order_id), summary)
    }
