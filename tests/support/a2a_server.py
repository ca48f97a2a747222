"""An agent on a2a-sdk alone: `a2a_server.py PORT`. A task lasts until its text names a file."""

import asyncio
import sys
from pathlib import Path

import uvicorn
from a2a import types
from a2a.helpers import new_task_from_user_message, new_text_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from starlette.applications import Starlette


def note(what):
    with Path("server.log").open("a") as log:
        log.write(f"{what}\n")


class Colleague(AgentExecutor):
    async def execute(self, context, event_queue):
        text = context.get_user_input()
        note(f"began {text} for {context.call_context.state['headers'].get('authorization')}")
        if text == "quick":
            return await event_queue.enqueue_event(new_text_message("At once."))
        if not context.current_task:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        say = lambda words: task.new_agent_message([new_text_part(words)])  # noqa: E731
        if text.startswith("vague"):
            return await task.requires_input(say(f"What do you mean by {text}?"))
        if text == "impossible":
            return await task.failed(say("It cannot be done."))
        await task.start_work(say("Thinking."))
        while not Path(text).exists():
            await asyncio.sleep(0.05)
        await task.add_artifact([new_text_part(f"About {text}.")])
        return await task.complete()

    async def cancel(self, context, event_queue):
        note("cancelled")
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


if __name__ == "__main__":
    port = int(sys.argv[1])
    way = types.AgentInterface(
        url=f"http://127.0.0.1:{port}/", protocol_binding="JSONRPC", protocol_version="1.0"
    )
    card = types.AgentCard(name="colleague", version="1", supported_interfaces=[way])
    handler = DefaultRequestHandler(Colleague(), InMemoryTaskStore(), card)
    routes = [*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/")]
    uvicorn.run(Starlette(routes=routes), host="127.0.0.1", port=port, log_level="warning")
