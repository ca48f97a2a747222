from google.adk.tools import AgentTool, LongRunningFunctionTool

from adk_longrun import JobAgent, JobTools
from adk_longrun.offline import choose_model

from . import backend, offline, tools

INSTRUCTION = """\
You handle refunds. When the customer asks for one, get the order id and start verify_order. Once
the order is verified or a supervisor approves, call refund_order, but ask first if anything that
the customer has said since leaves a doubt that they want it. If there can be no refund, say why.
When an order is paid, refused, withdrawn or has a ticket, cancel its open jobs. Say so when a job
began again or someone else cancelled it.

At a check-in, do only the first of these that applies to its order:
1. You have asked a supervisor or made an offer: call keep_waiting with seconds=600.
2. elapsed_seconds is under 10: call keep_waiting.
3. You have not asked status_agent: do so. If the service is down, offer a ticket with ask_user.
4. elapsed_seconds is 30 or more: offer a supervisor with ask_user.
5. elapsed_seconds is 15 or more, and you have not reassured the customer: do that, in the `say`
   of keep_waiting.
6. Otherwise call keep_waiting.

If the customer's reply to an offer is no clear yes or no, put the offer again. A no to an offer
does not withdraw the refund."""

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
        JobTools(tool_filter=["check_job", "cancel_job", "keep_waiting", "ask_user"]),
    ],
    after_tool_callback=tools.hide_supervisors_question,
)
