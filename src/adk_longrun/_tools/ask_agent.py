"""`ask_agent`: run another agent as the body of a job."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from typing import Any

from google.adk.agents import BaseAgent
from google.adk.agents.callback_context import CallbackContext
from google.adk.apps import App, ResumabilityConfig
from google.adk.events import Event
from google.adk.memory import InMemoryMemoryService
from google.adk.models import LlmRequest
from google.adk.plugins import BasePlugin
from google.adk.runners import Runner
from google.adk.workflow import BaseNode
from google.genai import types

from .. import _adk, _engine
from .._core.errors import JobError
from .._core.record import Record, Scope
from .._delivery.prompt import quoting
from .._delivery.reading import from_model, text_of
from .._engine.job_cache import JobCache
from .._execution.job import Job, operations_of
from . import asking, starting
from .inner_caller import AppPlugins, CallLimit, caller_inside, run_config
from .inner_jobs import passing_up_questions
from .inner_session import InnerSession, Item, files_of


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
    if the agent has made pictures or files, a list of the text and their `Part`s. When the agent
    stops for a confirmation or for input, the job asks. A restartable job stores the session, and
    goes on with it after a restart.

    In any 24 hours, a job's agents make at most the `max_llm_calls` of the run that started it.
    Past that, this raises `JobError`.

    The job's nudges reach the agent at its next model call; one that comes later than that gets a
    turn of its own, whose reply is added to the first.

    Args:
        state: What the session's state begins with.
        plugins: What the agent runs under, in place of the app's plugins. `()` is none.
    """
    inner = InnerSession(job, agent.name, request)
    app_plugins = AppPlugins(job, inner.name)
    await inner.open(dict(state or {}))
    if not (inner.items and inner.items[-1].is_last):
        inner.caller = await caller_inside(job)
        if plugins is None:
            plugins = await app_plugins.find(agent.name, inner.caller)
        await _converse(agent, request, job, inner, plugins)
    operations = operations_of(job)
    text = "\n\n".join(filter(None, dict.fromkeys(item.reply for item in inner.items)))
    files = files_of(inner.items)
    if operations.run_state.inside is not None:  # A step's value has no room for files.
        inner.attach(files)
        return "\n\n".join(filter(None, [text, *(part.text for part in files)]))
    return [*filter(None, [text]), *files] if files else text


async def _converse(
    agent: BaseAgent | BaseNode,
    request: str,
    job: Job,
    inner: InnerSession,
    plugins: Sequence[BasePlugin],
) -> None:
    operations = operations_of(job)
    cache = JobCache.of(inner.scope)
    scopes: set[Scope] = set()

    async def note_scope(started: Record) -> None:
        scopes.add(started.scope)

    token = starting.watch_jobs(note_scope)
    try:
        await _Conversation(agent, job, inner, plugins).run(request)
    except Exception as error:
        if inner.is_kept:  # The body may catch it, and a replay must then take the same way.
            await operations.notes.keep_error(inner.next_name, error)
        raise
    finally:
        starting.job_watchers.reset(token)
        # If the session ends here, nobody is left to hear from jobs that it started. The runner
        # stays open: closing it would close the app's plugins, and toolsets that other jobs use.
        if not (inner.is_kept and operations.run_state.stop_reason in ("parked", "shutdown")):
            for scope in scopes | ({inner.scope} if cache.loaded else set()):
                engine = await _engine.get()
                await engine.abandon(scope)


class _Conversation:
    """It finds what to do next from the session alone, so it can begin anywhere."""

    def __init__(
        self,
        agent: BaseAgent | BaseNode,
        job: Job,
        inner: InnerSession,
        plugins: Sequence[BasePlugin],
    ) -> None:
        self._job = job
        self._inner = inner
        self._notes = operations_of(job).notes
        self._name = agent.name
        self._questions = itertools.count(1)
        self._who = f"The agent {agent.name}"
        # Only in a resumable app does a sequence of agents stop at a question and go on from it.
        resumable = ResumabilityConfig.model_construct(is_resumable=True)
        self._limit = CallLimit(inner.caller)
        # The limit comes last, so that a call that a plugin answers itself is not counted.
        plugins = [_Nudges(job), *plugins, self._limit]
        self._runner = Runner(
            app=App(name="inner", root_agent=agent, plugins=plugins, resumability_config=resumable),
            app_name=job.app_name,  # An `App` is stricter about its name than a `Runner` is.
            session_service=inner,
            artifact_service=inner.artifacts,
            memory_service=InMemoryMemoryService(),
        )

    async def run(self, request: str) -> None:
        items = self._inner.items
        await self._notes.go_on(self._inner.name)
        if not items:
            await self._turn(new_message=_said(request))
        elif event := items[-1].event:
            self._refuse_to_repeat()
            await self._turn(invocation_id=event.invocation_id)
        while message := await self._next_message():
            await self._turn(new_message=message)
        await self._inner.add(Item(is_last=True))

    async def _next_message(self) -> types.Content | None:
        calls = _open_calls(self._events())
        if calls:
            self._questions = itertools.count(1)
            parts = await asking.respond(self._ask, self._who, calls)
            return types.Content(role="user", parts=parts)
        nudges = self._job.nudges()
        return _said("\n".join(nudges)) if nudges else None

    async def _turn(self, **start: Any) -> None:
        inner = self._inner
        run = self._runner.run_async(
            user_id=inner.scope.user,
            session_id=inner.id,
            run_config=run_config(inner.caller),
            **start,
        )
        with self._notes.working():
            jobs = JobCache.of(inner.scope)
            with self._limit.enforced():
                async with (
                    passing_up_questions(self._job, self._who, jobs),
                    aclosing(run) as events,
                ):
                    async for _ in events:
                        pass
            calls = _open_calls(self._events())
            if any(call.name == _adk.CREDENTIAL for call in calls):
                raise asking.no_credential(self._who)
            # What it says before a question, such as "I am paying it now", is not its reply.
            await inner.add(Item(reply="" if calls else self._reply()))

    def _reply(self) -> str:
        reply = ""
        error = None
        items = self._inner.items
        this_turn = itertools.takewhile(bool, (item.event for item in reversed(items)))
        for event in filter(None, reversed(list(this_turn))):
            if _is_reply(event):
                reply = text_of(event)
                error = None
            elif event.error_code:
                error = event.error_message or event.error_code
            elif event.output is not None:
                reply = str(event.output)
        if error:
            raise JobError(f"{self._name} could not reply: {error}")
        if not (reply or any(item.reply for item in items) or files_of(items)):
            raise JobError(f"{self._name} gave no reply.")
        return reply

    async def _ask(self, text: str, choices: Sequence[str] | None) -> Any:
        name = None
        if self._inner.is_kept:
            name = f"{self._inner.next_name} question {next(self._questions)}"
        return await self._notes.ask(text, choices, name)

    def _refuse_to_repeat(self) -> None:
        """One yes allows one run, so an approved call that was cut off does not run again."""
        asked: dict[str | None, dict[str, Any]] = {}
        running: dict[str | None, str] = {}
        for event in self._events():
            for call in event.get_function_calls():
                if call.name == _adk.CONFIRMATION:
                    asked[call.id] = (call.args or {}).get("originalFunctionCall", {})
            for each in event.get_function_responses():
                running.pop(each.id, None)
                if each.id in asked and (each.response or {}).get("confirmed"):
                    running[asked[each.id].get("id")] = asked[each.id].get("name", "")
        if running:
            raise JobError(
                f"{self._name} was interrupted in its approved call of "
                f"{', '.join(running.values())}, which is not repeated. It may have partly run."
            )

    def _events(self) -> list[Event]:
        return [item.event for item in self._inner.items if item.event]


def _is_reply(event: Event) -> bool:
    """A callback's `Content` needs no role."""
    has_no_role = event.content is not None and event.content.role is None
    return (from_model(event) or has_no_role) and bool(text_of(event))


def _open_calls(events: list[Event]) -> list[types.FunctionCall]:
    """The calls that only a response from outside can end."""
    calls: dict[str | None, types.FunctionCall] = {}
    for event in events:
        lasting = event.long_running_tool_ids or ()
        calls |= {call.id: call for call in event.get_function_calls() if call.id in lasting}
        for response in event.get_function_responses():
            calls.pop(response.id, None)
    return list(calls.values())


def _said(text: str) -> types.Content:
    return types.Content(role="user", parts=[types.Part(text=text)])


class _Nudges(BasePlugin):
    def __init__(self, job: Job) -> None:
        super().__init__(name="adk_longrun_nudges")
        self._job = job

    async def before_model_callback(
        self, *, callback_context: CallbackContext, llm_request: LlmRequest
    ) -> None:
        nudges = self._job.nudges()
        if nudges:
            ctx = callback_context.get_invocation_context()
            content = _said("\n".join(nudges))
            event = Event(author="user", invocation_id=ctx.invocation_id, content=content)
            await ctx.session_service.append_event(ctx.session, event)
            llm_request.contents.append(_said(quoting.defuse_prefix("\n".join(nudges))))
