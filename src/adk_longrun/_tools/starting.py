"""What happens when the model calls a job tool: from the call to its first response."""

import asyncio
import functools
import inspect
import logging
import secrets
from collections.abc import Awaitable, Callable
from contextvars import ContextVar, Token, copy_context
from typing import Any, NamedTuple
from uuid import UUID

from google.adk.sessions import InMemorySessionService
from google.adk.tools import ToolContext
from google.genai import types

from .. import _engine
from .._core import clock
from .._core.errors import JobError, StoreUnavailable
from .._core.function import JobFunction, Private, word_question
from .._core.ids import digest, new_job_id
from .._core.payload import payload_of
from .._core.record import (
    BACKGROUND,
    Activity,
    Code,
    Delivery,
    GraphRole,
    InputDigests,
    Node,
    OpenQuestion,
    Record,
)
from .._core.redaction import Redactor
from .._core.text import bounded, one_line
from .._core.values import pack_context
from .._delivery import batch, callers, graphs, outcomes, trees
from .._delivery.memo import memo_of
from .._delivery.transcript import scope_of
from .._engine import descriptions, settings
from .._engine.job_cache import JobCache
from .._execution import telemetry
from .._execution.failures import outcome_of
from . import nodes, reuse

_NO_UPDATES = (
    "No update will arrive by itself: to learn the result, use a tool that checks on the job or "
    "waits for it, if you have one."
)
_JOINED = "The same job was open already; this call joined it."
_REUSED = "Reused: an earlier run has done this job, so it has not been done again."
_NO_LASTING_STORE = (
    "No job has started. The server's folder is not writable, so a restart would lose the job "
    "while this conversation goes on. Its operator must set LONGRUN_DATABASE_URL."
)
_MAX_TENANT_CHARS = 200

logger = logging.getLogger("adk_longrun")


JobWatcher = Callable[[Record], Awaitable[None]]

#: Each enclosing inner agent adds a watcher, which is told of a job before the job starts.
job_watchers: ContextVar[tuple[JobWatcher, ...]] = ContextVar("job_watchers", default=())
#: Collects the ids of the jobs that are started or joined, as for one task of a served agent.
started_jobs: ContextVar[set[str]] = ContextVar("started_jobs")


class ModelCall(NamedTuple):
    """The call as the model made it, for a tool whose job function has other arguments."""

    name: str
    args: dict[str, Any]
    #: What the job shows before it has run.
    activity: Activity = Activity()
    #: What makes two calls the same, if that is less than all of the function's arguments.
    identity: Any = None
    #: These become `Caller.screens` and `Caller.awaits`.
    is_screened: bool = False
    is_awaited: bool = False


def watch_jobs(watcher: JobWatcher) -> Token[tuple[JobWatcher, ...]]:
    return job_watchers.set((*job_watchers.get(), watcher))


async def start(
    function: JobFunction, args: dict[str, Any], context: ToolContext, call: ModelCall | None = None
) -> Any:
    """Start or join the job for a call, and give the call's first response."""
    try:
        return await _start(function, args, context, call)
    except (JobError, StoreUnavailable) as error:
        if context.node:  # An error must not pass for a node's output.
            raise
        return {"error": one_line(str(error))}


async def _start(
    function: JobFunction, args: dict[str, Any], context: ToolContext, call: ModelCall | None
) -> Any:
    callers.note_run(context.get_invocation_context())
    listed, private = function.parameters.store(args, {} if call else _raw_arguments(context))
    if call:
        private = Private(given=listed, is_complete=True)
        listed = args = call.args
    if function.options.prepare:
        prepared = await _call_with_context(function.options.prepare, context, "preparing it")
        needed = _needed_from_user(context)
        if needed:
            return {"message": f"No job has started: the user must {needed} first."}
        private = private.but(context=pack_context(prepared))
    new = _new_record(function, context, listed, private)
    if call:
        caller = new.caller.but(screens=call.is_screened, awaits=call.is_awaited)
        new = new.but(name=call.name, activity=call.activity, caller=caller)
    if call and call.identity:
        new = new.with_inputs(private_digest=digest(call.identity))
    if not new.caller.job:  # An inner agent's job gets the tenant of the job that asked.
        new = new.but(tenant=await _tenant(context))
    cache = JobCache.of(new.scope)
    engine = await _engine.serving(cache)
    sessions = context.get_invocation_context().session_service
    if engine.is_temporary and not isinstance(sessions, InMemorySessionService):
        raise JobError(_NO_LASTING_STORE)
    siblings = {each.id or "" for each in _calls_of_reply(context)} - set(new.calls)
    earlier = await reuse.earlier_job(new, context) if new.graph.in_graph else None
    if earlier:
        if new.graph.node:
            is_reused = earlier.final and earlier.calls[0] != new.calls[0]
            return await nodes.output_of(earlier, context, is_reused=is_reused)
        response = await outcomes.inline_response(earlier, args, context)
        if response:
            return response | {"message": _REUSED}
    if function.question:  # The body may notify somebody, so a call that joins does not run it.
        duplicate = new.duplicate_among(cache.records(), siblings)
        if duplicate:
            new = new.but(questions=duplicate.questions)
        else:
            new = new.but(questions=await _word_task(function, listed, private))
        private = Private()
    for watcher in job_watchers.get():
        await watcher(new)
    if not new.caller.screens:
        memo_of(context.session).variables[new.calls[0]] = copy_context()
    record = await engine.start(new, listed, private, siblings)
    started_jobs.get(set()).add(record.id)
    if new.graph.node:
        return await nodes.output_of(record, context, is_reused=False)
    if function.options.inline_seconds:
        final = await _wait_briefly(cache, record, function.options.inline_seconds)
        response = await outcomes.inline_response(final, args, context) if final else None
        if response:
            return response
    payload = payload_of(record, clock.now())
    if record.id == new.id and not (record.options.for_person or record.is_timer):
        payload.setdefault("progress", "0%")
    gets_updates = trees.gets_updates(context.get_invocation_context())
    if not gets_updates:
        _warn_once(new.name, context.agent_name)
    if record.id != new.id:
        if not record.question:  # A question's message must stay word for word.
            payload["message"] = f"{_JOINED} {payload['message']}"
    elif record.is_timer:
        if not gets_updates:
            payload["message"] += " It cannot wake you here."
    elif not record.question:
        store = (await _engine.get()).store
        started = await descriptions.limit_message(store, record) or "Started."
        payload["message"] = started if gets_updates else f"{started} {_NO_UPDATES}"
    return payload


@functools.cache
def _warn_once(tool: str, agent: str) -> None:
    logger.warning(
        "%s has started a job, but its result will not reach the agent %s by itself. "
        "Make that agent a JobAgent, or run it in a Harness.",
        tool,
        agent,
    )


def _raw_arguments(context: ToolContext) -> dict[str, Any]:
    """The model's own arguments. ADK drops those it does not know, which would hide a typo."""
    calls = (each for each in _calls_of_reply(context) if each.id == context.function_call_id)
    return next((each.args or {} for each in calls), {})


def _calls_of_reply(context: ToolContext) -> list[types.FunctionCall]:
    event = batch.event_with_call(context)
    return event.get_function_calls() if event else []


async def _call_with_context(
    function: Callable[[ToolContext], Any], context: ToolContext, doing: str
) -> Any:
    """Call the author's function of the context, sync or async."""
    try:
        value = function(context)
        return await value if inspect.isawaitable(value) else value
    except JobError:
        raise
    except Exception as error:
        failure = outcome_of(error, Redactor())
        logger.error("A job has not started, because %s failed.\n%s", doing, failure.traceback)
        raise JobError(f"No job has started, because {doing} failed. {failure.error}") from None


def _needed_from_user(context: ToolContext) -> str | None:
    """What `prepare` has asked the user to do, if anything. ADK then calls the tool again."""
    if context.function_call_id in context.actions.requested_auth_configs:
        return "sign in"
    if context.function_call_id in context.actions.requested_tool_confirmations:
        return "confirm"
    return None


def _new_record(
    function: JobFunction, context: ToolContext, listed: dict[str, Any], private: Private
) -> Record:
    ctx = context.get_invocation_context()
    node = None
    call_id = context.function_call_id or ""
    if context.node:
        is_pushed = ctx.agent is None and bool(ctx.plugin_manager.get_plugin(trees.HARNESS_PLUGIN))
        node = Node(args=bounded(listed, 2000)[0], is_pushed=is_pushed)
        call_id = graphs.call_id(ctx.invocation_id, context.node_path)
    in_graph = reuse.is_in_graph(context) and function.key != BACKGROUND
    return Record(
        id=new_job_id(),
        scope=scope_of(context.session),
        name=function.name,
        calls=[call_id],
        created_at=clock.now(),
        function=function.key,
        trace=telemetry.current_trace(),
        caller=callers.caller_of(ctx),
        code=Code(instance=function.instance, process_local=function.is_local),
        inputs=InputDigests(
            args_digest=digest(listed), private_digest=digest([private.given, private.context])
        ),
        options=function.stored_options(),
        delivery=Delivery(seal=secrets.token_hex(16)),
        graph=GraphRole(
            node=node, in_graph=in_graph, graph_goes_on=in_graph and reuse.is_under_harness(ctx)
        ),
    )


async def _tenant(context: ToolContext) -> str:
    if not settings.tenant_of:
        return context.user_id
    tenant = await _call_with_context(settings.tenant_of, context, "finding its tenant")
    if isinstance(tenant, bool) or not isinstance(tenant, str | int | UUID) or tenant == "":
        logger.error("configure(tenant=) must give text or a number, not %.80r.", tenant)
        raise JobError("No job has started, because the caller has no tenant.")
    if len(str(tenant)) > _MAX_TENANT_CHARS:
        raise JobError(f"No job has started: a tenant has {_MAX_TENANT_CHARS} characters at most.")
    return str(tenant)


async def _word_task(
    function: JobFunction, listed: dict[str, Any], private: Private
) -> tuple[OpenQuestion, ...]:
    """Run the body of a person's task, which returns its question."""
    assert function.question is not None
    words = await asyncio.to_thread(function.body, **function.parameters.load(listed, private))
    text = word_question(str(await words if inspect.isawaitable(words) else words))
    return (OpenQuestion(question=function.question.but(text=text)),)


async def _read_from_store(job_id: str) -> Record:
    """A job leaves the cache once another call that joined it has had its result."""
    engine = await _engine.get()
    return await engine.get(job_id)


async def ended(cache: JobCache, job_id: str) -> Record:
    """Wait for a job's end."""
    with cache.wakeup() as wakeup:
        while not (record := cache.record(job_id) or await _read_from_store(job_id)).final:
            await wakeup.wait()
    return record


async def _wait_briefly(cache: JobCache, record: Record, seconds: float) -> Record | None:
    """The ended job, or None if it asks a question or takes longer than `seconds`."""
    loop = asyncio.get_running_loop()
    until = loop.time() + seconds
    with cache.wakeup() as wakeup:
        while not (newest := cache.record(record.id) or await _read_from_store(record.id)).final:
            if newest.question or until - loop.time() < 1e-3:
                return None
            await wakeup.wait(until - loop.time())
    return newest
