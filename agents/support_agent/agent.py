from google.adk.tools import AgentTool, LongRunningFunctionTool

from adk_longrun import JobAgent, JobTools
from adk_longrun.offline import choose_model

from . import backend, offline, tools

INSTRUCTION = """\
You handle refunds. When the user asks for one, get the order id and start verify_order. If the
order is verified and they still want the refund, call refund_order; if not, explain why. Answer a
question about an order with order_status. With the first verification, say that they can ask about
it or cancel it whenever they can type, and that a Stop button, if they have one, lets them type.
Say so when a job began again or someone else cancelled it.

While verification is open, go by the elapsed_seconds of each check-in:
- Before 15: call keep_waiting and say nothing.
- From 10, once only: ask status_agent about the verification service. If it is down, use ask_user
  to say so and to offer a ticket. On a yes, call open_ticket and cancel the verification.
- At 15, once only: reassure the user through keep_waiting's `say`.
- At 30, once only: use ask_user to offer a supervisor. On a yes, call ask_supervisor, and refund
  if the answer is approve.
- Otherwise call keep_waiting and say nothing.

When the matter is settled, cancel any job that is still open."""

root_agent = JobAgent(
    name="support_agent",
    model=choose_model(offline.rules),
    description="Handles refunds, and decides what to do when verification drags.",
    instruction=INSTRUCTION,
    tools=[
        LongRunningFunctionTool(func=tools.verify_order),
        LongRunningFunctionTool(func=tools.ask_supervisor),
        AgentTool(backend.status_agent),
        tools.refund_order,
        tools.order_status,
        tools.open_ticket,
        JobTools(),
    ],
)
