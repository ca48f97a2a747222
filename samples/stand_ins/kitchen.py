"""An MCP server, on stdio, whose one tool is a task that asks a question."""

import asyncio
from datetime import timedelta

from fastmcp import Context, FastMCP
from fastmcp.utilities.tasks import TaskConfig
from fastmcp_tasks import TasksExtension
from mcp import types

server = FastMCP("kitchen")
server.add_extension(TasksExtension())


@server.tool(task=TaskConfig(mode="required", poll_interval=timedelta(seconds=0.5)))
async def bake(ctx: Context) -> str | types.InputRequiredResult:
    """Bake a cake."""
    answer = (ctx.input_responses or {}).get("flavour")
    if not isinstance(answer, types.ElicitResult) or not answer.content:
        fields = {"flavour": {"type": "string", "enum": ["lemon", "chocolate"]}}
        form = types.ElicitRequestFormParams(
            message="Which flavour?", requested_schema={"type": "object", "properties": fields}
        )
        return types.InputRequiredResult(
            input_requests={"flavour": types.ElicitRequest(params=form)}
        )
    await ctx.report_progress(0, message="In the oven.")
    await asyncio.sleep(2)
    return f"One {answer.content['flavour']} cake."


if __name__ == "__main__":
    server.run(show_banner=False, log_level="ERROR")
