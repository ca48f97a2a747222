"""Replies to a message that comes while a `Workflow` runs, and would otherwise start it again."""

from google.adk.events import Event
from google.genai import types

from .. import _engine
from .._core.record import Record
from .._delivery.graphs import Graph
from .._delivery.loop import Cause, UserMessage
from .._delivery.new_run import NewRun
from .._delivery.reading import responds_in, text_of
from .._delivery.transcript import Call

_ENDED = "That came while the graph was running, so it has started nothing. That run is over now."
_STATUSES = {
    "pending": "waits for an answer",
    "done": "is done",
    "failed": "has failed",
    "cancelled": "was cancelled",
}


async def reply_if_graph_is_running(cause: Cause | None, transport: NewRun) -> Cause | None:
    """Return `cause`, unless it is a message during a graph's run.

    Such a message gets a fixed reply here, with no model call, and the result is None.
    """
    transcript = transport.backlog.transcript
    ctx = transport.context()
    graph = Graph.of(transport.runner.agent, transcript, transport.backlog.cache.records())
    # A stored message, whose turn a crash has cut short.
    if isinstance(cause, Event) and cause.author == "user":
        if not graph or cause.invocation_id == graph.invocation_id:
            return cause
        sent = cause
        stored = []
    elif isinstance(cause, UserMessage):
        sent = Event(author="user", content=cause.content)
        sent.actions.state_delta = dict(cause.state_delta or {})
        was_running = (
            cause.sent_at and max(transcript.node_ends.values(), default=0) > cause.sent_at
        )
        if responds_in(sent) or not (graph or (was_running and ctx.agent is None)):
            return cause
        hook = ctx.plugin_manager.run_on_user_message_callback
        sent.content = (
            await hook(invocation_context=ctx, user_message=cause.content) or cause.content
        )
        stored = [sent]
    else:
        return cause
    words = _ENDED
    if graph:
        is_answer = isinstance(cause, UserMessage) and await _answers(graph, text_of(sent), cause)
        words = "Your answer has been passed on." if is_answer else _status(graph)
    reply = Event(author=transport.runner.agent.name, content=types.ModelContent(words))
    await transport.append([*stored, reply], ctx)
    return None


def _asking(graph: Graph) -> list[tuple[Record, Call]]:
    """The jobs whose questions the user has been shown, and may answer."""
    return [
        (job, pause)
        for job in graph.jobs.values()
        for pause in graph.pauses
        if job.question
        and not job.question.operator_only
        and pause.id.startswith(f"{job.id}.{job.question.id}.")
    ]


async def _answers(graph: Graph, text: str, message: UserMessage) -> bool:
    """Pass the message on as an answer, if it is a choice of the only open question."""
    match _asking(graph):
        case [(job, pause)] if (
            job.question and (message.sent_at or 0) >= pause.event.timestamp - 0.01
        ):
            for choice in job.question.choices or ():
                if choice.casefold() == text.strip().casefold():
                    engine = await _engine.get()
                    await engine.resolve(job.id, choice, job.question.id, "person")
                    return True
    return False


def _status(graph: Graph) -> str:
    last_attempts = {job.calls[-1]: job for job in graph.jobs.values()}
    jobs = [f"{job.name} {_in_words(job)}." for job in last_attempts.values()]
    questions = [str(pause.args.get("message")) for _, pause in _asking(graph)]
    return "\n\n".join(
        ["The graph is still under way, so that has started nothing.", *jobs, *questions]
    )


def _in_words(job: Record) -> str:
    if job.final or job.question:
        return _STATUSES[job.status]
    return f"is at {job.percent}%" if job.percent else "is under way"
