"""Runs an agent in a job's body, for `ask_agent` and for `background(agent, restartable=True)`.

The agent gets a session of its own, which a restartable job stores in its journal. Each turn is
one ADK run. Between turns, the job asks any questions at which the agent has stopped.
"""

import asyncio
import functools
import itertools
import json
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any

from google.adk.agents import BaseAgent, LlmAgent
from google.adk.apps import App, ResumabilityConfig
from google.adk.events import Event
from google.adk.memory import InMemoryMemoryService
from google.adk.plugins import BasePlugin
from google.adk.runners import Runner
from google.adk.workflow import BaseNode
from google.genai import types

from .. import _adk, _engine
from .._core import clock, transitions
from .._core.errors import JobError, JobNotFound, JobRefused
from .._core.record import Caller, Question, Record, Scope, Wait
from .._delivery import callers, trees
from .._delivery.outcomes import plain
from .._delivery.plugins import install as install_job_plugin
from .._delivery.reading import from_model, text_of
from .._engine.job_cache import JobCache
from .._execution.job import Job, operations_of
from . import asking, starting
from .inner_plugins import CallLimit, CallsRunOnce, Progress, run_config, user_text
from .inner_session import InnerSession, Item, files_of

_PLUGIN_POLL_SECONDS = 15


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


class InnerRun:
    """One conversation with an inner agent. After a restart it goes on from the stored session.

    Args:
        is_whole_job: Whether the job's body only runs this agent. The agent's steps are then the
            job's progress, and it need not reply, since its state changes are a result too.
        operator_only: Whether only an operator may answer the agent's questions.
    """

    def __init__(
        self,
        agent: BaseAgent | BaseNode,
        request: str,
        job: Job,
        *,
        is_whole_job: bool = False,
        operator_only: bool = False,
    ) -> None:
        self._agent = agent
        self._request = request
        self._job = job
        self._is_whole_job = is_whole_job
        self._operator_only = operator_only
        self._name = agent.name
        self._who = f"The agent {agent.name}"
        self._notes = operations_of(job).notes
        self._inner = InnerSession(job, agent.name, request)
        self._questions = itertools.count(1)
        self._limit: CallLimit
        self._runner: Runner

    async def finish(
        self, state: Mapping[str, Any], plugins: Sequence[BasePlugin] | None
    ) -> InnerSession:
        """Start or resume the agent, and run it to its end. `plugins=None` means the app's."""
        inner = self._inner
        app_plugins = _AppPlugins(self._job, inner.name)
        await inner.open(dict(state))
        if inner.items and inner.items[-1].is_last:
            return inner
        inner.caller = await _inner_caller(self._job)
        if plugins is None:
            plugins = await app_plugins.find(self._name, inner.caller)

        run_state = operations_of(self._job).run_state
        message = run_state.latest[2]
        cache = JobCache.of(inner.scope)
        scopes: set[Scope] = set()

        async def record_scope(started: Record) -> None:
            scopes.add(started.scope)

        token = starting.watch_jobs(record_scope)
        try:
            self._make_runner(plugins)
            await self._converse()
        except Exception as error:
            if inner.is_stored:  # The body may catch the error, so a replay must raise it too.
                await self._notes.keep_error(inner.next_name, error)
            raise
        finally:
            starting.job_watchers.reset(token)
            # Unless the session will be resumed, cancel the jobs that it has started. The runner
            # stays open: closing it would close the app's plugins, and other jobs' toolsets.
            if not (inner.is_stored and run_state.stop_reason in ("parked", "shutdown")):
                for scope in scopes | ({inner.scope} if cache.loaded else set()):
                    engine = await _engine.get()
                    await engine.abandon(scope)
        if not run_state.stop_reason:
            self._job.report(*run_state.latest[:2], message)  # Restore the body's own message.
        return inner

    def _make_runner(self, plugins: Sequence[BasePlugin]) -> None:
        inner = self._inner
        progress = Progress(self._agent, counts_steps=self._is_whole_job)
        progress.show_on(self._job)
        self._limit = CallLimit(inner.caller)
        resume = _adk.ResumeCutNodes("adk_longrun_resume")
        run_once = CallsRunOnce(inner, self._notes, progress)
        app = App(
            name="inner",
            root_agent=self._agent,
            # The limit comes last, so that a call that a plugin answers itself is not counted.
            plugins=[resume, run_once, progress, *plugins, self._limit],
            # Only in a resumable app does a sequence stop at a question and go on from it.
            resumability_config=ResumabilityConfig.model_construct(is_resumable=True),
        )
        self._runner = Runner(
            app=app,
            app_name=self._job.app_name,  # An `App` is stricter about its name than a `Runner` is.
            session_service=inner,
            artifact_service=inner.artifacts,
            memory_service=InMemoryMemoryService(),
        )
        install_job_plugin(self._runner.plugin_manager)

    async def _converse(self) -> None:
        items = self._inner.items
        await self._notes.go_on(self._inner.name)
        if not items:
            await self._run_turn(new_message=user_text(self._request))
        elif items[-1].event:  # A turn was under way.
            self._fail_if_an_approved_call_was_cut_off()
            await self._run_turn(invocation_id=items[-1].event.invocation_id)
        while message := await self._next_message():
            await self._run_turn(new_message=message)
        await self._inner.add(Item(is_last=True))

    async def _next_message(self) -> types.Content | None:
        """The answers to the agent's questions, or else any new nudges. None ends the run."""
        calls = _open_calls(self._events())
        if calls:
            self._fail_if_a_node_cannot_resume(calls)
            self._questions = itertools.count(1)
            parts = await asking.respond(self._ask, self._who, calls)
            return types.Content(role="user", parts=parts)
        nudges = self._job.nudges()
        return user_text("\n".join(nudges)) if nudges else None

    async def _run_turn(self, **start: Any) -> None:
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
                    _forwarding_questions(self._job, self._who, jobs, self._operator_only),
                    aclosing(run) as events,
                ):
                    async for _ in events:
                        pass
            calls = _open_calls(self._events())
            if any(call.name == _adk.CREDENTIAL for call in calls):
                raise asking.no_credential(self._who)
            # Text before a question, such as "I am paying it now", is not the reply.
            await inner.add(Item(reply="" if calls else self._reply_of_last_turn()))

    def _reply_of_last_turn(self) -> str:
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
                is_text = isinstance(event.output, str) or not self._is_whole_job
                reply = str(event.output) if is_text else json.dumps(plain(event.output))
        if error:
            raise JobError(f"{self._name} could not reply: {error}")
        has_result = reply or any(item.reply for item in items) or files_of(items)
        if not (has_result or self._is_whole_job):
            raise JobError(f"{self._name} gave no reply.")
        return reply

    async def _ask(self, text: str, choices: Sequence[str] | None) -> Any:
        name = None
        if self._inner.is_stored:
            name = f"{self._inner.next_name} question {next(self._questions)}"
        return await self._notes.ask(text, choices, name, operator_only=self._operator_only)

    def _fail_if_a_node_cannot_resume(self, calls: list[types.FunctionCall]) -> None:
        """ADK would take the answer for such a node's output, and skip the rest of its work."""
        for event in self._events():
            if any(call in calls for call in event.get_function_calls()):
                node = trees.find(self._agent, event.node_info.name)
                is_a_group = node and node.sub_agents and not isinstance(node, LlmAgent)
                is_in_a_graph = "/" in event.node_info.path
                if node and is_a_group and is_in_a_graph and not node.rerun_on_resume:
                    raise JobError(
                        f"{event.author} has a question, but the node {node.name} cannot go on "
                        f"from an answer. Give {node.name} rerun_on_resume=True."
                    )

    def _fail_if_an_approved_call_was_cut_off(self) -> None:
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
    """Whether it is text from the model, or from a callback, whose `Content` may lack a role."""
    has_no_role = event.content is not None and event.content.role is None
    return (from_model(event) or has_no_role) and bool(text_of(event))


def _open_calls(events: list[Event]) -> list[types.FunctionCall]:
    """The long-running calls, such as confirmations, that have no response yet."""
    calls: dict[str | None, types.FunctionCall] = {}
    for event in events:
        long_running = event.long_running_tool_ids or ()
        calls |= {call.id: call for call in event.get_function_calls() if call.id in long_running}
        for response in event.get_function_responses():
            calls.pop(response.id, None)
    return list(calls.values())


# What the agent takes from the run that started the job


async def _inner_caller(job: Job) -> Caller:
    """The `Caller` that is recorded on any job that the inner agent starts."""
    if operations_of(job).replay.is_bare:
        return Caller(plugins=(), session=job.session_id)
    engine = await _engine.get()
    record = await engine.get.persistently(job.id)
    caller = record.caller
    return caller.but(
        session=caller.session or job.session_id,
        job=record.id,
        first_job=caller.first_job or record.id,
        is_cleanup=record.final,
    )


class _AppPlugins:
    """Finds the app's plugins for one inner run. `name` is that of its session."""

    def __init__(self, job: Job, name: str) -> None:
        self._job = job
        self._operations = operations_of(job)
        self._note = f"{name} plugins"
        self._has_waited = bool(self._operations.notes.recall(self._note))

    async def find(self, agent_name: str, caller: Caller) -> Sequence[BasePlugin]:
        """If this process lacks them, a restartable job waits for another. Any other job fails."""
        operations = self._operations
        if operations.replay.is_bare:
            return ()
        await operations.notes.go_on(self._note)
        while (plugins := callers.plugins_of(self._job.app_name, caller)) is None:
            await self._wait(self._missing_plugins_message(agent_name, caller))
        if self._has_waited:
            await operations.notes.keep(self._note, True)  # This ends the job's wait.
        return plugins

    async def _wait(self, reason: str) -> None:
        operations = self._operations
        has_timeout = operations.replay.timeouts.next_deadline() is not None
        if has_timeout or not operations.notes.can_keep():
            raise JobError(reason)
        if not self._has_waited:
            await operations.notes.keep(self._note, True)
            self._has_waited = True
        now = clock.now()
        wait = Wait(
            kind="poll",
            entry=self._note,
            branch=operations.run_state.branch,
            until=now + _PLUGIN_POLL_SECONDS,
            every=_PLUGIN_POLL_SECONDS,
            reason=reason,
        )
        await operations.parking.pause(wait, now)

    def _missing_plugins_message(self, agent_name: str, caller: Caller) -> str:
        return (
            f"{agent_name} does not run without its app's plugins, which this process lacks: "
            f"{', '.join(caller.plugins or ())}. In the agent's module, write "
            f"app = App(name={self._job.app_name!r}, root_agent=..., plugins=[...]), "
            "or pass plugins= to ask_agent."
        )


# The questions of jobs that the agent has started


@asynccontextmanager
async def _forwarding_questions(
    job: Job, who: str, inner: JobCache, operator_only: bool
) -> AsyncIterator[None]:
    """Meanwhile, `job` asks the questions of the `inner` jobs, and passes back the answers."""
    ask = functools.partial(operations_of(job).notes.ask, operator_only=operator_only)
    watching = asyncio.create_task(_forward_each_question(job, ask, who, inner))
    try:
        yield
    finally:
        watching.cancel()
        await asyncio.wait([watching])


async def _forward_each_question(job: Job, ask: asking.Ask, who: str, inner: JobCache) -> None:
    """A question is withdrawn once it has expired, or an operator has answered it."""
    asked: dict[tuple[str, str], asyncio.Task[None]] = {}
    with inner.wakeup() as wakeup:
        try:
            while True:
                open_now = {
                    (record.id, question.id): (record, question)
                    for record in inner.records()
                    if (question := record.question)
                    and not (question.operator_only or record.options.for_person)
                }
                for key in open_now.keys() - asked.keys():
                    asked[key] = asyncio.create_task(
                        _forward_question(job, ask, who, *open_now[key])
                    )
                for key, task in asked.items():
                    if key not in open_now and not task.cancelling():
                        task.cancel()
                await wakeup.wait()
        finally:
            for task in asked.values():
                if not task.cancelling():
                    task.cancel()
            await asyncio.gather(*asked.values(), return_exceptions=True)


async def _forward_question(
    job: Job, ask: asking.Ask, who: str, record: Record, question: Question
) -> None:
    engine = await _engine.get()
    schema = {"enum": question.choices}
    try:
        answer = await asking.request_input(ask, who, question.text, schema)
    except JobError:  # The user has declined, or cannot be asked.
        await engine.apply.persistently(
            record.id, lambda it, now: transitions.cancel(it, "user", now)
        )
    else:
        with suppress(JobRefused, JobNotFound):
            await engine.resolve.persistently(record.id, answer, question.id, who=job.id)
