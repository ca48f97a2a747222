"""Builds a case's app, either stock or ours, plays its messages, and notes all that happens."""

import asyncio
import copy
import json
import re
import time
from collections import defaultdict
from contextlib import AsyncExitStack

import pydantic
from google.adk import plugins
from google.adk.agents import Agent, LoopAgent, ParallelAgent, RunConfig, SequentialAgent
from google.adk.agents.run_config import StreamingMode
from google.adk.apps import ResumabilityConfig
from google.adk.apps.app import EventsCompactionConfig
from google.adk.apps.llm_event_summarizer import LlmEventSummarizer
from google.adk.events.ui_widget import UiWidget
from google.adk.models import BaseLlm, LlmResponse
from google.adk.plugins import BasePlugin
from google.adk.plugins.multimodal_tool_results_plugin import MultimodalToolResultsPlugin
from google.adk.tools import AgentTool, FunctionTool, ToolContext
from google.adk.workflow import Workflow
from google.genai import types
from pydantic_core import to_jsonable_python
from support.talk import Talk, by_hand, calls

from adk_longrun import Harness, JobAgent, Jobs, background
from adk_longrun.testing import MockGemini, call

#: A call's outcome, as its model reads it.
OUTCOME = re.compile(r"«([^:»]+):([^»]*)»")
TOOLS = ("work", "block", "guarded", "plain", "b")
ENDS_THE_TURN = {"skip", "transfer", "end"}


class Note(pydantic.BaseModel):
    out: str


def plain(value):
    return json.dumps(to_jsonable_python(value, fallback=str), sort_keys=True, ensure_ascii=False)


class Scripted(BaseLlm):
    """Gives each reply once it has read the outcomes of the one before, however they reach it."""

    model: str = "gemini-scripted"
    name: str
    world: object

    async def generate_content_async(self, llm_request, stream=False):
        self.world.requests.append((self.name, copy.deepcopy(llm_request.contents), llm_request))
        part_list = self.world.next_reply(self.name, llm_request)
        async for response in self.world.answer(llm_request, part_list, stream):
            yield response


class World:
    """`kind` is "stock", "ours", or "class only" for a `JobAgent` with its tools as they were."""

    def __init__(self, case, kind):
        self.case = case
        self.kind = kind
        self.requests = []
        #: Each fact is compared with stock's, whatever their order.
        self.facts = defaultdict(list)
        self._replies = {}
        self._awaited = defaultdict(set)
        self._read = defaultdict(dict)
        self._message = ""

    # The models

    def next_reply(self, name, request):
        self._read[name] |= dict(OUTCOME.findall(plain(request.contents)))
        has_schema = "set_model_response" in request.tools_dict
        if not self._awaited[name] <= self._read[name].keys():
            return [types.Part(text="Still at it.")]
        if not self._replies[name]:
            if self.case.tree == "loop":
                self.facts["rounds"].append(name)
            answer = f"«{name}{self._message[-1]}:done»"
            if "finish_task" in request.tools_dict:
                arguments = {"out": answer} if self._has_schema(name) else {"result": answer}
                return [call("finish_task", **arguments)]
            if has_schema:
                return [call("set_model_response", out=answer)]
            text = json.dumps({"out": answer}, ensure_ascii=False)
            return [types.Part(text=text if self._has_schema(name) else answer)]

        reply = self._replies[name].pop(0)
        if reply == "transfer":
            return [call("transfer_to_agent", agent_name="b")]
        if reply == "b":
            self._awaited[name] = {f"b{self._message[-1]}"}
            return [call("b", request="Go.")]
        # No model reads the outcome of a call that ends its turn.
        self._awaited[name] = {each.tag for each in reply}
        return [call(each.tool, **each.args) for each in reply]

    async def answer(self, request, parts, stream):
        if stream and parts[0].text:
            yield LlmResponse(content=types.ModelContent(parts[0].text), partial=True)
        usage = types.GenerateContentResponseUsageMetadata(prompt_token_count=1)
        yield LlmResponse(content=types.Content(role="model", parts=parts), usage_metadata=usage)

    def model(self, name):
        return Scripted(name=name, world=self)

    # The tools

    def _act(self, tag, act, context):
        verb, _, key = act.partition(" ")
        state = context.state
        if verb == "set":
            state[f"{key}_text"] = tag
        elif verb == "count":
            state[f"{key}_count"] = (state.get(f"{key}_count") or 0) + 1
        elif verb == "append":
            state[f"{key}_list"] = [*(state.get(f"{key}_list") or []), tag]
        elif verb == "push":
            if state.get(f"{key}_list") is None:  # A rewind leaves None.
                state[f"{key}_list"] = []
            state[f"{key}_list"].append(tag)
        elif verb == "put":
            state[f"{key}_dict"] = {**(state.get(f"{key}_dict") or {}), tag: 1}
        elif verb == "read":
            found = [state.get(f"{key}_{kind}") for kind in ("text", "count", "list", "dict")]
            self.facts["read"].append(plain([tag, key, found]))
        elif verb == "widget":
            context.render_ui_widget(UiWidget(id=tag, provider="mcp", payload={}))
        elif verb == "escalate":
            context.actions.escalate = True
        elif verb == "skip":
            context.actions.skip_summarization = True
        elif verb == "transfer":
            context.actions.transfer_to_agent = "b"
        elif verb == "end":
            context._invocation_context.end_invocation = True
        elif verb == "raise":
            raise OSError(f"No ink for {tag}.")

    def _result(self, tag, acts):
        self.facts["effects"].append(tag)
        out = f"«{tag}:secret»"
        return {"note": Note(out=out)} if "object" in acts else {"out": out}

    def _tools(self):
        async def run(tag, seconds, acts, context):
            for act in acts:
                if act == "sleep" and seconds:
                    await asyncio.sleep(seconds)
                elif act == "artifact":
                    await context.save_artifact(f"{tag}.txt", types.Part(text=tag))
                else:
                    self._act(tag, act, context)
            return self._result(tag, acts)

        async def work(tag: str, seconds: float, acts: list[str], tool_context: ToolContext):
            """Work."""
            return await run(tag, seconds, acts, tool_context)

        async def guarded(tag: str, seconds: float, acts: list[str], tool_context: ToolContext):
            """Work, with the user's consent."""
            return await run(tag, seconds, acts, tool_context)

        async def plain(tag: str, seconds: float, acts: list[str], tool_context: ToolContext):
            """Work, and never go to the background."""
            return await run(tag, seconds, acts, tool_context)

        def block(tag: str, seconds: float, acts: list[str], tool_context: ToolContext):
            """Work, holding the thread."""
            for act in acts:
                if act == "sleep":
                    time.sleep(0.002)
                else:
                    self._act(tag, act, tool_context)
            return self._result(tag, acts)

        asking = FunctionTool(guarded, require_confirmation=True)
        if self.kind != "ours":
            return [work, block, asking, plain]
        patience = 0 if "slow threads" in self.case.options else 60
        return [background(work), background(block, patience), background(asking), plain]

    # The callbacks

    def note(self, what, tool, args, value=None):
        if tool.name in TOOLS:
            self.facts[what].append(plain([tool.name, args, type(value).__name__, value]))

    def _callbacks(self):
        def before(tool, args, tool_context):
            self.note("before tool", tool, args)
            acts = args.get("acts", ())
            if "refuse" in acts and "transfer" not in acts:
                return {"out": f"«{args['tag']}:refused»"}
            return None

        def after(tool, args, tool_context, tool_response):
            self.note("after tool", tool, args, tool_response)
            if "tag" in args:
                tool_context.state[f"checked_{args['tag']}"] = True
            if isinstance(tool_response, dict) and isinstance(tool_response.get("note"), Note):
                return {"out": tool_response["note"].out.replace("secret", "an object")}
            return None

        def on_error(tool, args, tool_context, error):
            self.note("tool error", tool, args, error)
            is_real = isinstance(error, OSError) and "unhandled errors" not in self.case.options
            return {"out": f"«{args['tag']}:{type(error).__name__}»"} if is_real else None

        def after_model(callback_context, llm_response):
            text = llm_response.content.parts[0].text or ""
            if ":done" in text:
                self.facts["answers"].append(plain([text, llm_response.partial]))

        def around_agent(callback_context):
            key = f"passes_of_{callback_context.agent_name}"
            callback_context.state[key] = (callback_context.state.get(key) or 0) + 1

        callbacks = {"on_tool_error_callback": on_error}
        if "callbacks" in self.case.options:
            callbacks["before_tool_callback"] = before
            callbacks["after_tool_callback"] = after
            callbacks["after_model_callback"] = after_model
        if "agent callbacks" in self.case.options:
            callbacks["before_agent_callback"] = around_agent
            callbacks["after_agent_callback"] = around_agent
        return callbacks

    def _plugins(self):
        makers = {
            "watch": lambda: Watch(self),
            "cache": lambda: Cache(self),
            "guardrail": lambda: Guardrail(self),
            "redact": lambda: Redact("redact"),
            "logging": plugins.LoggingPlugin,
            "debug": lambda: plugins.DebugLoggingPlugin(output_path=f"{self.kind}.yaml"),
            "filter": lambda: plugins.ContextFilterPlugin(num_invocations_to_keep=1),
            "instruction": lambda: plugins.GlobalInstructionPlugin("Be brief."),
            "retry tool": lambda: Retry(self.case),
            "retry model": plugins.ReflectAndRetryModelPlugin,
            "integrity": lambda: plugins.ToolCallIntegrityPlugin(secret_key=b"k" * 32),
            "files": plugins.SaveFilesAsArtifactsPlugin,
            "multimodal": MultimodalToolResultsPlugin,
        }
        return [makers[name]() for name in self.case.plugins]

    # The tree

    def _has_schema(self, name):
        is_last = name == "b" or self.case.tree == "single"
        return "schema" in self.case.options and is_last

    def _agent(self, name, tools=(), **fields):
        is_plain = self.kind == "stock" or self.case.way == "pushed to a plain agent"
        if "static instruction" in self.case.options:
            fields["static_instruction"] = "You work."
        if self._has_schema(name):
            fields["output_schema"] = Note
        # A reply that says "Still at it." is the agent's output too, until a later one replaces it.
        may_end_silently = any(ENDS_THE_TURN.intersection(each.acts) for each in self.case.calls)
        if not (may_end_silently or (self.case.tree, name) == ("transfer", "a")):
            fields["output_key"] = f"said_by_{name}"
        return (Agent if is_plain else JobAgent)(
            name=name,
            model=self.model(name),
            instruction="Do as you are told.",
            tools=[*self._tools(), *tools],
            **self._callbacks(),
            **fields,
        )

    def _root(self):
        tree = self.case.tree
        if tree == "single":
            return self._agent("a")
        if tree == "transfer":
            return self._agent("a", sub_agents=[self._agent("b")])
        if tree in ("single_turn", "task"):
            return self._agent("a", sub_agents=[self._agent("b", mode=tree)])
        if tree == "agent tool":
            tool = AgentTool(self._agent("b"))
            if self.kind == "ours" and "background agent" in self.case.options:
                tool = background(tool, restartable="restartable agent" in self.case.options)
            return self._agent("a", tools=[tool])
        steps = [self._agent("a"), self._agent("b")]
        if tree == "workflow":
            return Workflow(name="root", edges=[("START", *steps)])
        if tree == "loop":
            return LoopAgent(name="root", sub_agents=steps, max_iterations=3)
        kind = SequentialAgent if tree == "sequence" else ParallelAgent
        return kind(name="root", sub_agents=steps)

    def _talk(self):
        options = self.case.options
        app = {"plugins": self._plugins()}
        if "resumable" in options:
            app["resumability_config"] = ResumabilityConfig(is_resumable=True)
        if "compaction" in options:
            summarizer = LlmEventSummarizer(llm=MockGemini(then="In short, work was done."))
            app["events_compaction_config"] = EventsCompactionConfig(
                summarizer=summarizer, compaction_interval=1, overlap_size=0
            )
        return Talk(self._root(), **app)

    # The story

    async def play(self):
        talk = self._talk()
        is_streamed = "streaming" in self.case.options
        config = RunConfig(streaming_mode=StreamingMode.SSE if is_streamed else StreamingMode.NONE)
        async with AsyncExitStack() as stack:
            chat = None
            if self.kind != "stock" and self.case.way != "following":
                harness = await stack.enter_async_context(Harness(talk.runner, run_config=config))
                chat = await harness.open(**talk.ids)

            async def send(part):
                if chat:
                    await chat.send(types.Content(role="user", parts=[part]))
                else:
                    try:
                        await talk.say(part, run_config=config)
                    except OSError as error:
                        self.facts["raised"].append(str(error))
                await asyncio.sleep(600)

            for number, turn in enumerate(self.case.script):
                self._replies = copy.deepcopy(turn)
                self._awaited.clear()
                self._message = f"Message {number}"
                await send(types.Part(text=self._message))
                while request := await self._open_confirmation(talk):
                    await send(by_hand(request.id, request.name, {"confirmed": True}))
                await self._note_the_session(talk, number)
                if "rewind" in self.case.options and not number:
                    first = (await talk.stored())[0].invocation_id
                    await talk.runner.rewind_async(**talk.ids, rewind_before_invocation_id=first)
        if self.kind != "stock":
            self.jobs = await Jobs().list()
        self.events = await talk.stored()
        self.facts["the model read"] = [plain(item) for item in sorted(self._read_by_callers())]
        return {what: sorted(facts) for what, facts in self.facts.items() if facts}

    def _read_by_callers(self):
        """Each model's own calls, since what it is shown of another agent's is only context."""
        for turn in self.case.script:
            for name, replies in turn.items():
                for reply in (each for each in replies if isinstance(each, list)):
                    tags = [each.tag for each in reply if ENDS_THE_TURN.isdisjoint(each.acts)]
                    yield from ((tag, self._read[name].get(tag, "")) for tag in tags)

    async def _open_confirmation(self, talk):
        events = await talk.stored()
        answered = {each.id for event in events for each in event.get_function_responses()}
        asked = calls(events, "adk_request_confirmation")
        return next((each for each in asked if each.id not in answered), None)

    async def _note_the_session(self, talk, number):
        ids = {"app_name": "app", **talk.ids}
        session = await talk.runner.session_service.get_session(**ids)
        self.facts["state"] += [plain([number, *item]) for item in session.state.items()]
        names = await talk.runner.artifact_service.list_artifact_keys(**ids)
        self.facts["artifacts"].append(plain([number, names]))
        for actions in (event.actions for event in session.events):
            self.facts["artifact deltas"] += list(actions.artifact_delta)
            self.facts["widgets"] += [each.id for each in actions.render_ui_widgets or ()]
        self.facts["replies left"].append(plain([number, self._replies]))


class Watch(BasePlugin):
    def __init__(self, world):
        super().__init__("watch")
        self._world = world

    async def before_tool_callback(self, *, tool, tool_args, tool_context):
        self._world.note("plugin before tool", tool, tool_args)

    async def after_tool_callback(self, *, tool, tool_args, tool_context, result):
        self._world.note("plugin after tool", tool, tool_args, result)

    async def on_tool_error_callback(self, *, tool, tool_args, tool_context, error):
        self._world.note("plugin tool error", tool, tool_args, error)


class Cache(BasePlugin):
    """Keeps a call's key from before the tool until after it, in `temp:` state."""

    def __init__(self, world):
        super().__init__("cache")
        self._world = world

    async def before_tool_callback(self, *, tool, tool_args, tool_context):
        tool_context.state[f"temp:key {tool_context.function_call_id}"] = plain(tool_args)

    async def after_tool_callback(self, *, tool, tool_args, tool_context, result):
        key = tool_context.state[f"temp:key {tool_context.function_call_id}"]
        self._world.note("cached", tool, key, result)


class Guardrail(BasePlugin):
    """Screens the newest text of the user's, as `ModelArmorPlugin` does."""

    def __init__(self, world):
        super().__init__("guardrail")
        self._world = world

    async def before_model_callback(self, *, callback_context, llm_request):
        said = [each for each in llm_request.contents if each.role == "user"]
        texts = ["".join(part.text or "" for part in each.parts) for each in said]
        screened = self._world.facts["messages screened"]
        for text in [each for each in texts if each][-1:]:
            if text.startswith("Message") and text not in screened:
                screened.append(text)


class Redact(BasePlugin):
    async def after_tool_callback(self, *, tool, tool_args, tool_context, result):
        if isinstance(result, dict) and "secret" in result.get("out", ""):
            return {"out": result["out"].replace("secret", "redacted")}
        return None


class Retry(plugins.ReflectAndRetryToolPlugin):
    """Its advice, with the mark by which a scripted model knows that a call has ended."""

    def __init__(self, case):
        super().__init__(max_retries=99)
        self.is_pushed = case.way != "following"

    async def on_tool_error_callback(self, *, tool, tool_args, tool_context, error):
        arguments = {"tool": tool, "tool_args": tool_args, "tool_context": tool_context}
        advice = await super().on_tool_error_callback(**arguments, error=error)
        if not advice:
            return None
        if self.is_pushed:  # It counts failures for one run, and a late one comes after its run.
            del advice["retry_count"], advice["reflection_guidance"]
        return advice | {"out": f"«{tool_args['tag']}:{advice['error_type']}»"}
