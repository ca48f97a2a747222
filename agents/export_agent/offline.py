"""What the user can type when there is no API key. With a key, none of this is used."""

from pathlib import Path
from typing import Any

from adk_longrun.offline import Commands, Exchange

from . import export, formats

BOTH = "export_data export_type=csv; export_data export_type=json"
PHRASES = {
    "Export my data to {export_type=CSV}": "export_data",
    "Start a {export_type=JSON} data export": "export_data",
    "Export my data to both CSV and JSON simultaneously": BOTH,
    "Can you export my data for {export_type=Excel}?": "export_data",
    "Which tables are there?": "list_tables",
    "Has my {export_type=CSV} export finished?": "status",
    "Export the {table=airports} table as {export_type=jsonl}": "export_data",
    "Export {table=airports} to {export_type=CSV}": "export_data",
    "Cancel the {export_type=CSV} export": "cancel",
}


class Exports(Commands):
    def subject(self, job: Exchange) -> str:
        kind = str(job.args.get("export_type")).upper().replace("EXCEL", "Excel")
        table = f" of {job.args['table']}" if job.args.get("table") else ""
        return f"the {kind} export{table}"

    def outcome(self, job: Exchange, result: Any) -> str:
        path = Path(result["path"]).as_posix().removeprefix(f"{Path.cwd().as_posix()}/")
        return (
            f"is done: {formats.counted(result['rows'], 'row')} in {path} {result.get('note', '')}"
        )


rules = Exports(
    PHRASES,
    choices={"export_type": formats.NAMES, "table": lambda: export.list_tables()["tables"]},
    required={"table": lambda: export.list_tables()["default"] is None},
)
