"""`Conversation.start`: a call of a job tool that the app makes, with no model.

The call and its response are stored as a model's would be, so that everything finds the job. Only
the call's id tells them apart, and `session_view.py` keeps them from the prompt.
"""

import asyncio
import contextvars
import inspect
import json
import secrets
from collections.abc import Iterator
from typing import Any

from google.adk.agents import InvocationContext, LlmAgent
from google.adk.agents.readonly_context import ReadonlyContext
from google.adk.events import Event
from google.adk.tools import BaseTool
from google.genai import types

from .. import _adk
from .._core.errors import JobError
from .._delivery import routing, trees
from .._delivery.new_run import NewRun
from .._delivery.reading import APP_CALL, text_of
from .._tools import starting
from .._tools.background import adapted

_NEEDS_THE_USER = "It needs the user's confirmation or sign-in, which only the agent can ask for."


class AppStart:
    """One call of `Conversation.start`."""

    def __init__(self, tool: object, arguments: dict[str, Any]) -> None:
        name = getattr(tool, "name", None) or getattr(tool, "__name__", tool)
        if not isinstance(name, str):
            raise TypeError(f"start takes a tool or its name, not {type(tool).__name__}.")
        self._name = name
        try:
            text = json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()
        except (TypeError, ValueError) as error:
            raise JobError(f"The arguments for {name} must be JSON. {error}.") from None
        self._arguments: dict[str, Any] = json.loads(text)
        self._job_ids: set[str] = set()
        self._variables = contextvars.copy_context()
        self._variables.run(starting.started_jobs.set, self._job_ids)
        self._response: dict[str, Any] = {}
        self._error: Exception | None = None

    def payload(self) -> dict[str, Any]:
        """The job's first payload. Raises `JobError` if no job has started."""
        if self._error:
            raise self._error
        if not self._job_ids:
            raise JobError(str(self._response["error"]))
        return self._response

    async def run(self, transport: NewRun) -> None:
        """Make the tool call. The caller must hold the session's lock."""
        try:
            await asyncio.create_task(self._run(transport), context=self._variables)
        # The caller has made a mistake, which must not count as a failed turn.
        except JobError as error:
            self._error = error

    async def _run(self, transport: NewRun) -> None:
        ctx, tool = await self._find(transport.context())
        self._refuse_unknown_arguments(tool)
        active_agent = routing.active_agent(transport.backlog.transcript, ctx)
        try:
            refusal = await ctx.plugin_manager.run_before_run_callback(invocation_context=ctx)
            if refusal:
                words = text_of(Event(author="", content=refusal))
                raise JobError(f"A plugin has refused to start {self._name}: {words}")
            await self._call(transport, ctx, tool)
        finally:
            await ctx.plugin_manager.run_after_run_callback(invocation_context=ctx)
        if active_agent and active_agent != routing.active_agent(transport.backlog.transcript, ctx):
            await transport.append([Event(author=active_agent)], ctx)

    async def _call(self, transport: NewRun, ctx: InvocationContext, tool: BaseTool) -> None:
        assert ctx.agent is not None
        call_id = APP_CALL + secrets.token_hex(8)
        call = types.FunctionCall(id=call_id, name=tool.name, args=self._arguments)
        content = types.Content(role="model", parts=[types.Part(function_call=call)])
        await transport.append([Event(author=ctx.agent.name, content=content)], ctx)

        answer = await _adk.call_tools(ctx, transport.turn.events[-1], [tool])
        if answer is None:
            raise JobError(f"{tool.name} has started no job.")
        [response] = answer.get_function_responses()
        actions = answer.actions
        if actions.requested_tool_confirmations or actions.requested_auth_configs:
            response.response = {"error": f"{tool.name} has not started. {_NEEDS_THE_USER}"}
            actions.requested_tool_confirmations = {}
            actions.requested_auth_configs = {}
        given = response.response or {}
        if not (self._job_ids or "error" in given):
            response.response = {"error": f"A callback has refused to start {tool.name}: {given}"}
        await transport.append([answer], ctx)
        self._response = dict(response.response or {})

    async def _find(self, ctx: InvocationContext) -> tuple[InvocationContext, BaseTool]:
        """The tool, and a context for the first agent that has it."""
        names = []
        for agent in _talking_agents(ctx.agent):
            agent = agent.model_copy(update={"tools": adapted(agent.tools)})
            own = ctx.model_copy(update={"agent": agent})
            for tool in await agent.canonical_tools(ReadonlyContext(own)):
                if trees.starts_job(tool) or trees.is_background(tool):
                    if tool.name == self._name:
                        return own, tool
                    names.append(tool.name)
        raise JobError(
            f"No agent that talks to the user has a job tool named {self._name!r}. "
            f"Their job tools are: {', '.join(names) or 'none'}."
        )

    def _refuse_unknown_arguments(self, tool: BaseTool) -> None:
        """ADK would drop an unknown argument in silence, which hides a typo."""
        function = getattr(tool, "func", None)
        if not function:
            return
        parameters = inspect.signature(function).parameters
        if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            return
        valid = [name for name in parameters if name != "tool_context"]
        unknown = sorted(self._arguments.keys() - valid)
        if unknown:
            raise JobError(
                f"Invalid arguments for {tool.name}. {', '.join(unknown)}: no such argument "
                f"(valid: {', '.join(valid)})."
            )


def _talking_agents(agent: object) -> Iterator[LlmAgent]:
    if isinstance(agent, LlmAgent) and trees.talks_to_user(agent):
        yield agent
        for each in agent.sub_agents:
            yield from _talking_agents(each)
