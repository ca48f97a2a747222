"""The two agents behind the support desk. Settings make their service slow, or take it down."""

import asyncio
import os
from typing import Any

from google.adk.agents import Agent

from adk_longrun import JobError
from adk_longrun.offline import choose_model

from . import offline, orders


def read_status_page() -> dict[str, str]:
    """Read whether the verification service is up or down."""
    status = os.environ.get("VERIFY_SERVICE_STATUS", "").strip().lower() or "up"
    if status not in ("up", "down"):
        raise JobError(f"VERIFY_SERVICE_STATUS must be up or down, not {status!r}.")
    return {"verification_service": status}


async def look_up_order(order_id: str) -> dict[str, Any]:
    """Check an order against the order book."""
    delay = os.environ.get("VERIFY_DELAY_SECONDS", "").strip() or "4"
    if not delay.replace(".", "", 1).isdecimal():
        raise JobError(f"VERIFY_DELAY_SECONDS must be a number, 0 or more, not {delay!r}.")
    await asyncio.sleep(float(delay))
    while read_status_page()["verification_service"] == "down":
        await asyncio.sleep(1)
    return await asyncio.to_thread(orders.verify, orders.clean_id(order_id))


verifier = Agent(
    name="verifier",
    model=choose_model(offline.verifier_rules, announce=False),
    instruction='Call look_up_order. Reply "Verified: " or "Not verified: ", and then its reason.',
    tools=[look_up_order],
)

status_agent = Agent(
    name="status_agent",
    model=choose_model(offline.status_rules, announce=False),
    description="Says whether the verification service is up or down.",
    instruction="Call read_status_page, and say in one sentence whether the service is up or down.",
    tools=[read_status_page],
)
