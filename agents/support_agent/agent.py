from google.adk.tools import AgentTool, LongRunningFunctionTool

from adk_longrun import JobAgent, JobTools
from adk_longrun.offline import choose_model

from . import backend, offline, tools

INSTRUCTION = """\
You handle refunds. When the customer asks for one, get the order id and start verify_order. Once
the order is verified or a supervisor approves, call refund_order, but ask first if anything that
the customer has said since leaves a doubt that they want it. If there can be no refund, say why.
A supervisor's result with answered_by "default" is no denial: say that nobody answered in time.
Cancel an order's open jobs, a supervisor's task too, as soon as it is verified, refused, withdrawn
or has a ticket or a supervisor's result. Say so when a job began again or someone else cancelled
it.

At a check-in, do only the first of these that applies to its order:
1. A supervisor has it, or your offer for it is open or was declined: call keep_waiting, with
   seconds=600 only if this holds for every open order.
2. You have not asked status_agent: do so, then go on down this list.
3. The service is down: offer a ticket with ask_user.
4. elapsed_seconds is 30 or more: offer a supervisor with ask_user.
5. elapsed_seconds is 15 or more: call keep_waiting with the seconds that are left until 30. If you
   have not reassured the customer yet, do that in its `say`.
6. Otherwise call keep_waiting with seconds=5.

Put a question again until it gets a clear yes or no, which "ok thanks" is not. On a yes to an
offer, call ask_supervisor or open_ticket. On a no, call keep_waiting with seconds=600, and refund
the order when it is verified. If it was verified before the answer came, just refund it."""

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
    before_tool_callback=tools.check_owner,
    after_tool_callback=tools.hide_supervisors_question,
)
