"""`background(agent, restartable=True)`: an `AgentTool` whose agent runs in a job's body."""

import json
from dataclasses import replace
from types import CodeType, FrameType
from typing import Any

import pydantic
from google.adk.agents import BaseAgent, LlmAgent
from google.adk.tools import AgentTool, ToolContext
from google.adk.workflow import BaseNode

from .. import _adk
from .._core.function import JobFunction
from .._core.identity import qualified_name
from .._core.journal import RunOutcome
from .._core.options import JobOptions
from .._core.record import Late
from .._core.text import one_line
from .._delivery import batch, sync_tools, trees
from .._delivery.outcomes import plain
from .._engine.registry import registry
from .._execution.job import Job
from . import starting
from .inner_run import InnerRun
from .inner_session import files_of

#: By the id of each code object that has called `background`: that object, and a copy of the body.
_body_copies: dict[int, tuple[CodeType, CodeType]] = {}


class AgentJob(AgentTool):
    """A tool that is declared as an `AgentTool` is, and whose call starts a job.

    `caller` is the stack frame that called `background`.
    """

    def __init__(
        self,
        source: AgentTool | BaseNode,
        caller: FrameType,
        options: JobOptions,
        operator_only: bool,
    ) -> None:
        tool = source if isinstance(source, AgentTool) else AgentTool(_as_agent(source))
        super().__init__(tool.agent, tool.skip_summarization, include_plugins=tool.include_plugins)
        self.is_long_running = True
        agent = source.agent if isinstance(source, AgentTool) else source
        schema = _adk.schemas_of(tool.agent)[1]
        plugins = None if tool.include_plugins else ()
        skips_summary = tool.skip_summarization
        outline = _outline(agent)

        async def body(
            request: str, state: dict[str, Any], earlier_calls: list[str], job: Job
        ) -> RunOutcome:
            # The registry tells bodies apart by the plain values that they capture.
            _ = outline
            run = InnerRun(agent, request, job, is_whole_job=True, operator_only=operator_only)
            with sync_tools.off_the_loop():
                session = await run.finish(state, plugins)
            files = files_of(session.items)
            session.attach(files)
            changes = plain(session.state_changes())
            late = Late(
                state=changes,
                state_before={key: state.get(key) for key in changes},
                copied=tuple(changes),
                merged_calls=tuple(earlier_calls),  # As on stock ADK, a later call's write wins.
                skips_summary=skips_summary,
                is_reply=skips_summary,
            )
            replies = session.replies()
            if schema and replies:
                return RunOutcome(
                    kind="done", result=_adk.parse_reply(schema, replies[-1]), late=late
                )
            text = "\n\n".join([*replies, *(part.text for part in files if part.text)])
            return RunOutcome(kind="done", result=text, late=late)

        _attribute_to_caller(caller, body, self.name)
        options = replace(
            options,
            name=options.name or qualified_name(body),
            inline_seconds=0 if skips_summary else options.inline_seconds,
        )
        self.job_function = JobFunction(body=body, handle=Job, options=options)
        registry.add(self.job_function)

    async def run_async(self, *, args: dict[str, Any], tool_context: ToolContext) -> Any:
        request = args.get("request")
        schema = _adk.schemas_of(self.agent)[0]
        if schema:
            try:
                request = schema.model_validate(args).model_dump_json(
                    exclude_none=True, by_alias=False
                )
            except pydantic.ValidationError as error:
                return {"error": one_line(f"Invalid arguments for {self.name}. {error}", 1000)}
        elif not (isinstance(request, str) and request.strip() and len(args) == 1):
            given = one_line(json.dumps(args, default=str))
            return {"error": f"{self.name} takes one argument, the text `request`, not {given}."}

        # A `temp:` key may hold a credential, so it is never stored.
        state = tool_context.state.to_dict().items()
        reply = batch.event_with_call(tool_context)
        calls = [each.id or "" for each in (reply.get_function_calls() if reply else ())]
        own = tool_context.function_call_id
        inputs = {
            "request": request,
            "state": plain({k: v for k, v in state if not k.startswith(("temp:", "_adk"))}),
            "earlier_calls": calls[: calls.index(own)] if own in calls else [],
        }
        call = starting.ModelCall(self.name, plain(args), identity=request)
        return await starting.start(self.job_function, inputs, tool_context, call)


def _as_agent(node: BaseNode) -> BaseAgent:
    """An `AgentTool` takes only an agent, so a `Workflow` is declared by an equivalent one."""
    if isinstance(node, BaseAgent):
        return node
    schema: Any = node.input_schema
    is_a_model = isinstance(schema, type) and issubclass(schema, pydantic.BaseModel)
    return LlmAgent(
        name=node.name,
        description=node.description,
        input_schema=schema if is_a_model else None,
        output_schema=node.output_schema,
    )


def _outline(node: object) -> list[Any]:
    """The names, instructions and tools of an agent tree, which tell it from its namesakes."""
    own = [getattr(node, name, None) for name in ("name", "instruction", "static_instruction")]
    tools = [getattr(tool, "func", tool) for tool in getattr(node, "tools", ())]
    return [*own, tools, *map(_outline, trees.children(node))]


def _attribute_to_caller(caller: FrameType, body: Any, name: str) -> None:
    """Give the body the name and the code identity that it would have if the caller defined it.

    The registry can then tell a reloaded module from a factory that makes different agents.
    """
    code = caller.f_code
    body.__code__ = _body_copies.setdefault(id(code), (code, body.__code__.replace()))[1]
    body.__module__ = caller.f_globals.get("__name__", "")
    body.__name__ = name
    body.__qualname__ = name if code.co_name == "<module>" else f"{code.co_qualname}.{name}"
