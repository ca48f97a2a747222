"""`AutoTracingPlugin` patches every module that an agent reaches, so it gets its own process."""

import sys

SCRIPT = """
import asyncio
from google.adk.apps import App
from google.adk.plugins.auto_tracing_plugin import AutoTracingPlugin
from google.adk.runners import InMemoryRunner
from opentelemetry.sdk.trace import TracerProvider
from adk_longrun import JobAgent, background
from adk_longrun.testing import MockGemini, call, virtual_time

async def draw(tool_context) -> str:
    await asyncio.sleep(30)
    tool_context.state["drawn"] = True
    return "a cat"

@virtual_time
async def main():
    model = MockGemini(call("draw"), "Started.", "Done.")
    agent = JobAgent(name="studio", model=model, tools=[background(draw)])
    plugin = AutoTracingPlugin(tracer=TracerProvider().get_tracer("test"))
    runner = InMemoryRunner(app=App(name="app", root_agent=agent, plugins=[plugin]))
    await runner.run_debug("Draw.", user_id="u", session_id="s", quiet=True)
    session = await runner.session_service.get_session(app_name="app", user_id="u", session_id="s")
    print(hasattr(JobAgent.clone, "__wrapped__"), session.state, model.responses()[0]["result"])

main()
"""


def test_a_slow_call_works_though_the_plugin_has_wrapped_the_librarys_functions(processes):
    assert "True {'drawn': True} a cat" in processes.run(sys.executable, "-c", SCRIPT)
