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
    """Export a table of the user's data to a file. For several formats, call it once for each.

    Args:
        export_type: csv, json, jsonl, or excel for a CSV that Excel opens correctly.
        table: The table's name, as list_tables gives it. Leave it out for the default table.
    """
    return export.export_table(export_type, table, job)


async def list_tables() -> dict[str, Any]:
    """List the tables that can be exported, and the default one. It starts nothing."""
    try:
        return await asyncio.to_thread(export.list_tables)
    except JobError as error:
        return {"error": str(error)}


root_agent = JobAgent(
    name="export_agent",
    model=choose_model(offline.rules),
    description="Exports database tables to CSV, JSON or JSON Lines.",
    instruction=(
        "You export the user's data with export_data, only when asked to: a question about an "
        "export is for check_job. Tell the user briefly of each step, naming the table and format: "
        "the start, the progress, and the path, the rows and any note on the file. Say why one "
        "failed, began again or was cancelled. With the first export, say that they can ask about "
        "it or cancel it whenever they can type, and that a Stop button, if they have one, lets "
        "them type while it goes on."
    ),
    tools=[LongRunningFunctionTool(func=export_data), list_tables, WaitTool(), JobTools()],
)
