"""The support agent's tools. The rules about money are here and in `orders`, not in a prompt."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any

from google.adk.tools import BaseTool, ToolContext
from pydantic import AfterValidator

from adk_longrun import CheckIns, Job, JobError, Jobs, ask_agent, long_running, person_task

from . import backend, orders

OrderId = Annotated[str, AfterValidator(orders.clean_id)]


@long_running(
    check_ins=CheckIns(every=10, backoff=1),
    deadline_seconds=900,
    restartable=True,
    hint="Verification takes 3 to 5 seconds. Beyond 30, the backend may be in trouble.",
)
async def verify_order(order_id: OrderId, job: Job) -> str:
    """Check whether one order may be refunded. For several, make the calls in the same reply."""
    return await ask_agent(backend.verifier, f"Verify order {order_id}.", job)


@person_task(
    choices=["approve", "deny"],
    expires_seconds=600,
    default="deny",
    operator_only=True,
    check_ins=None,
)
async def ask_supervisor(order_id: OrderId, reason: str) -> str:
    """Ask a supervisor to approve a refund without verification, if the customer wants that."""
    if any(task["status"] == "pending" for task in await _note_reviews(order_id)):
        raise JobError(f"A supervisor has been asked about order {order_id} already.")
    facts = await asyncio.to_thread(orders.refer, order_id)
    return f"Approve a refund of order {order_id} ({facts})? The agent's reason: {reason[:300]!r}"


async def refund_order(order_id: str, tool_context: ToolContext) -> dict[str, Any]:
    """Pay an order's refund. It works once, and never after a supervisor's denial."""
    order_id = orders.clean_id(order_id)
    await _note_reviews(order_id)
    approved = any(_says(task, "approve") for task in await _reviews(Jobs(tool_context), order_id))
    return await _in_book(orders.refund, order_id, approved)


async def order_status(order_id: str) -> dict[str, Any]:
    """Look up an order and whether it has been refunded, to answer a question about it."""
    order_id = orders.clean_id(order_id)
    await _note_reviews(order_id)
    return await _in_book(orders.describe, order_id)


async def open_ticket(order_id: str, summary: str) -> dict[str, Any]:
    """Have a person follow up on a refund later, if the customer wants that."""
    return await _in_book(orders.open_ticket, orders.clean_id(order_id), summary)


async def check_owner(
    tool: BaseTool, args: dict[str, Any], tool_context: ToolContext
) -> dict[str, Any] | None:
    """No tool runs for an order but the caller's own. Somebody else's looks like none at all."""
    if "order_id" not in args:
        return None
    order_id = orders.clean_id(args["order_id"])
    if await asyncio.to_thread(orders.belongs_to, order_id, tool_context.user_id):
        return None
    return {"error": f"There is no order {order_id}."}


def hide_supervisors_question(
    tool: BaseTool, args: dict[str, Any], tool_context: ToolContext, tool_response: dict[str, Any]
) -> dict[str, Any] | None:
    """The customer's chat and the model learn only that the order waits."""
    if tool.name == "ask_supervisor" and tool_response.get("status") == "pending":
        shown = {key: value for key, value in tool_response.items() if key != "choices"}
        return {**shown, "message": "Waiting for a supervisor."}
    return None


async def _note_reviews(order_id: str) -> list[dict[str, Any]]:
    """Bring the order book up to date. A denial in any conversation binds them all."""
    tasks = await _reviews(Jobs(), order_id)
    denied = any(_says(task, "deny") for task in tasks)
    await asyncio.to_thread(orders.note_review, order_id, denied=denied, on_record=bool(tasks))
    return tasks


async def _reviews(jobs: Jobs, order_id: str) -> list[dict[str, Any]]:
    return [
        job
        for job in await jobs.list(finished=None, function="ask_supervisor")
        if job["name"] == "ask_supervisor" and job["args"].get("order_id") == order_id
    ]


def _says(task: dict[str, Any], answer: str) -> bool:
    """Whether a supervisor gave this answer. The default after ten minutes is nobody's decision."""
    result: dict[str, str] = task.get("result", {})
    return result.get("answer") == answer and result.get("answered_by") != "default"


async def _in_book(action: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
    try:
        return await asyncio.to_thread(action, *args)
    except JobError as error:
        return {"error": str(error)}
