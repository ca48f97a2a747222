import os

from google.adk.tools import LongRunningFunctionTool

from adk_longrun import CheckIns, Job, JobAgent, JobTools, ask_agent, long_running
from adk_longrun.offline import choose_model

from . import offline
from .colleague import colleague

BEAT = CheckIns(every=5, backoff=1)
HINT = "The colleague is slow, and always answers in the end."


@long_running(check_ins=BEAT, restartable=True, hint=HINT)
async def ask_colleague(question: str, job: Job) -> str:
    """Put a question to your colleague, who is wise but slow. The result is the answer."""
    return await ask_agent(colleague, question, job)


tool = LongRunningFunctionTool(func=ask_colleague)
if url := os.environ.get("COLLEAGUE_URL", "").strip():  # The colleague is an A2A server.
    from adk_longrun.a2a import remote_agent

    tool = remote_agent(
        url, name=tool.name, description=tool.description, check_ins=BEAT, hint=HINT
    )

root_agent = JobAgent(
    name="patient_agent",
    model=choose_model(offline.rules),
    description="Asks a slow colleague, and keeps the user company meanwhile.",
    instruction=(
        "Put each new question of the user's to your colleague, unless it is about the wait. Do "
        "not answer it yourself. At each check-in, keep the user company with one short, friendly "
        "sentence that you have not used before. Nobody knows how long it will take, so name no "
        "time, and do not say that it is nearly done. When the answer arrives, pass it on."
    ),
    tools=[tool, JobTools()],
)
