from typing import Annotated, Any

from google.adk.tools import LongRunningFunctionTool
from pydantic import AfterValidator

from adk_longrun import Job, JobAgent, JobTools, WaitTool, long_running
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
        export_type: csv, json or jsonl.
        table: The table's name. Leave it out unless the user names one.
    """
    return export.export_table(export_type, table, job)


root_agent = JobAgent(
    name="export_agent",
    model=choose_model(offline.rules),
    description="Exports database tables to CSV, JSON or JSON Lines.",
    instruction=(
        "You export the user's data with export_data. Start several exports at once when asked "
        "for several formats. Then tell the user briefly of each step: that it has started, its "
        "progress, and at the end the file's path and its number of rows. If it fails, say why."
    ),
    tools=[LongRunningFunctionTool(func=export_data), WaitTool(), JobTools()],
)
