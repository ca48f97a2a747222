import asyncio
from typing import Annotated, Any

from google.adk.tools import LongRunningFunctionTool
from pydantic import AfterValidator

from adk_longrun import Job, JobAgent, JobError, JobTools, WaitTool, long_running
from adk_longrun.offline import choose_model

from . import export, formats, offline


@long_running(restartable=True)
def export_data(
    export_type: Annotated[str, AfterValidator(formats.parse_name)],
    table: str | None = None,
    *,
    job: Job,
) -> dict[str, Any]:
    """Export one table to one file. For several files, make the calls in the same reply.

    Args:
        export_type: csv, json, jsonl, or excel for an .xlsx workbook.
        table: The table's name, as list_tables gives it. Leave it out for the default table.
    """
    return export.export_table(export_type, table, job)


async def list_tables() -> dict[str, Any]:
    """List the tables that can be exported, and the default one."""
    try:
        return await asyncio.to_thread(export.list_tables)
    except JobError as error:
        return {"error": str(error)}


root_agent = JobAgent(
    name="export_agent",
    model=choose_model(offline.rules),
    description="Exports database tables to CSV, JSON, JSON Lines or Excel.",
    instruction=(
        "You export the user's data, only when they ask for an export. Tell them briefly of each "
        "step, naming the format: the start, the progress, and at the end the table, the path, the "
        "rows and any note. Say why an export failed, began again or was cancelled."
    ),
    tools=[LongRunningFunctionTool(func=export_data), list_tables, WaitTool(), JobTools()],
)
