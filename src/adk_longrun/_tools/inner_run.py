"""Runs an agent in a job's body, in a session of its own that the job can store."""

import itertools
import json
from collections.abc import Mapping, Sequence
from contextlib import aclosing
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
from .._core.errors import JobError
from .._core.record import Record, Scope
from .._delivery import plugin, trees
from .._delivery.outcomes import plain
from .._delivery.reading import from_model, text_of
from .._engine.job_cache import JobCache
from .._execution.job import Job, operations_of
from . import asking, starting
from .inner_caller import AppPlugins, CallLimit, caller_inside, run_config
from .inner_calls import CallsRunOnce
from .inner_jobs import passing_up_questions
from .inner_progress import Progress, said
from .inner_session import InnerSession, Item, files_of


class InnerRun:
    """It finds what to do next from the session alone, so it can begin anywhere.

    Args:
        is_the_job: Whether the body does nothing else. The agent's steps are then the job's
            progress, and it need not reply, since its changes to the state are a result too.
        operator_only: Whether its questions are an operator's.
    """

    def __init__(
        self,
        agent: BaseAgent | BaseNode,
        request: str,
        job: Job,
        *,
        is_the_job: bool = False,
        operator_only: bool = False,
    ) -> None:
        self._agent = agent
        self._request = request
        self._job = job
        self._is_the_job = is_the_job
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
        """Run the agent, or go on with it, to its end. With no `plugins` it has the app's."""
        inner = self._inner
        app_plugins = AppPlugins(self._job, inner.name)
        await inner.open(dict(state))
        if inner.items and inner.items[-1].is_last:
            return inner
        inner.caller = await caller_inside(self._job)
        if plugins is None:
            plugins = await app_plugins.find(self._name, inner.caller)

        run_state = operations_of(self._job).run_state
        message = run_state.latest[2]
        cache = JobCache.of(inner.scope)
        scopes: set[Scope] = set()

        async def note_scope(started: Record) -> None:
            scopes.add(started.scope)

        token = starting.watch_jobs(note_scope)
        try:
            self._make_runner(plugins)
            await self._converse()
        except Exception as error:
            if inner.is_kept:  # The body may catch it, and a replay must then take the same way.
                await self._notes.keep_error(inner.next_name, error)
            raise
        finally:
            starting.job_watchers.reset(token)
            # If the session ends here, nobody is left to hear from jobs that it started. The runner
            # stays open: closing it would close the app's plugins, and other jobs' toolsets.
            if not (inner.is_kept and run_state.stop_reason in ("parked", "shutdown")):
                for scope in scopes | ({inner.scope} if cache.loaded else set()):
                    engine = await _engine.get()
                    await engine.abandon(scope)
        if not run_state.stop_reason:
            self._job.report(*run_state.latest[:2], message)  # The agent is no longer at work.
        return inner

    def _make_runner(self, plugins: Sequence[BasePlugin]) -> None:
        inner = self._inner
        progress = Progress(self._agent, counts_steps=self._is_the_job)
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
        plugin.install(self._runner.plugin_manager)

    async def _converse(self) -> None:
        items = self._inner.items
        await self._notes.go_on(self._inner.name)
        if not items:
            await self._turn(new_message=said(self._request))
        elif event := items[-1].event:
            self._refuse_to_repeat()
            await self._turn(invocation_id=event.invocation_id)
        while message := await self._next_message():
            await self._turn(new_message=message)
        await self._inner.add(Item(is_last=True))

    async def _next_message(self) -> types.Content | None:
        calls = _open_calls(self._events())
        if calls:
            self._refuse_if_a_node_cannot_resume(calls)
            self._questions = itertools.count(1)
            parts = await asking.respond(self._ask, self._who, calls)
            return types.Content(role="user", parts=parts)
        nudges = self._job.nudges()
        return said("\n".join(nudges)) if nudges else None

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
                    passing_up_questions(self._job, self._who, jobs, self._operator_only),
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
                is_text = isinstance(event.output, str) or not self._is_the_job
                reply = str(event.output) if is_text else json.dumps(plain(event.output))
        if error:
            raise JobError(f"{self._name} could not reply: {error}")
        has_result = reply or any(item.reply for item in items) or files_of(items)
        if not (has_result or self._is_the_job):
            raise JobError(f"{self._name} gave no reply.")
        return reply

    async def _ask(self, text: str, choices: Sequence[str] | None) -> Any:
        name = None
        if self._inner.is_kept:
            name = f"{self._inner.next_name} question {next(self._questions)}"
        return await self._notes.ask(text, choices, name, operator_only=self._operator_only)

    def _refuse_if_a_node_cannot_resume(self, calls: list[types.FunctionCall]) -> None:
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
