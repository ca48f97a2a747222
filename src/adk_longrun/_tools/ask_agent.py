"""`ask_agent`: run another agent as the body of a job."""

from collections.abc import Mapping, Sequence
from typing import Any

from google.adk.agents import BaseAgent
from google.adk.plugins import BasePlugin
from google.adk.workflow import BaseNode

from .._execution.job import Job, operations_of
from .inner_run import InnerRun
from .inner_session import files_of


async def ask_agent(
    agent: BaseAgent | BaseNode,
    request: str,
    job: Job,
    *,
    state: Mapping[str, Any] | None = None,
    plugins: Sequence[BasePlugin] | None = None,
) -> str | Any:
    """Put a request to any ADK agent, in a session of its own, and return its reply.

    Call it from an async job body. The agent runs as the job's app and user. The reply is text, or
    if the agent has made pictures or files, a list of the text and their `Part`s. The job's message
    and log name the agent and the tool at work. When the agent stops for a confirmation or for
    input, the job asks. A restartable job stores the session, and goes on with it after a restart.

    In any 24 hours, a job's agents make at most the `max_llm_calls` of the run that started it.
    Past that, this raises `JobError`.

    The job's nudges reach the agent at its next model call; one that comes later than that gets a
    turn of its own, whose reply is added to the first.

    Args:
        state: What the session's state begins with.
        plugins: What the agent runs under, in place of the app's plugins. `()` is none.
    """
    session = await InnerRun(agent, request, job).finish(state or {}, plugins)
    text = "\n\n".join(session.replies())
    files = files_of(session.items)
    if operations_of(job).run_state.inside is not None:  # A step's value has no room for files.
        session.attach(files)
        return "\n\n".join(filter(None, [text, *(part.text for part in files)]))
    return [*filter(None, [text]), *files] if files else text
