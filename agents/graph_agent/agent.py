import os
import shutil
import time
from pathlib import Path
from typing import Any

from google.adk.agents import Context
from google.adk.events import Event, EventActions
from google.adk.tools import LongRunningFunctionTool
from google.adk.workflow import Workflow
from google.genai.types import ModelContent

from adk_longrun import Job, Jobs, long_running

from . import airports


async def choose(node_input: str, ctx: Context) -> Event:
    """Any message but a country's code ends the graph here."""
    country = node_input.strip().upper()
    questions = [job["message"] for job in await Jobs(ctx).list() if job["status"] == "pending"]
    if questions:  # This message may be meant as the answer, and "no" is also Norway's code.
        reply = f"A question is open: {questions[0]} Answer it in its form, or on its card."
    elif airports.of(country):
        return Event(output={"country": country}, actions=EventActions(route="known"))
    else:
        reply = "Send a country's two-letter code, such as NZ, to export its airports."
    return Event(content=ModelContent(reply))


@long_running(restartable=True)
def export(country: str, job: Job) -> dict[str, Any]:
    """Write a country's airports to a draft, slowly enough to watch."""
    for tenth in range(10):
        job.report(tenth, 10)
        time.sleep(0.4)
    draft = Path(os.environ.get("EXPORT_DIR") or "exports") / f"draft-{job.id}" / f"{country}.csv"
    rows = airports.write(country, draft)
    job.attach(draft)
    return {"draft": str(draft), "rows": rows}


@long_running(restartable=True)
async def approve(draft: str, rows: int, job: Job) -> dict[str, Any]:
    """Ask the user whether a draft may be published."""
    answer = await job.ask(f"Publish {Path(draft).name}, with {rows} rows?", choices=["yes", "no"])
    return {"draft": draft, "answer": answer}


def decide(node_input: dict[str, Any]) -> Event:
    return Event(
        output={"draft": node_input["draft"]}, actions=EventActions(route=node_input["answer"])
    )


@long_running(restartable=True)
def publish(draft: str) -> str:
    """Copy a draft to the folder of published files."""
    folder = Path(draft).parents[1] / "published"
    folder.mkdir(exist_ok=True)
    return str(shutil.copy(draft, folder))


def announce(node_input: str) -> Event:
    return Event(content=ModelContent(f"Published as `{node_input}`."), output=node_input)


def decline() -> Event:
    return Event(content=ModelContent("Nothing has been published."), output="declined")


exporting, approving, publishing = map(LongRunningFunctionTool, (export, approve, publish))

root_agent = Workflow(
    name="graph_agent",
    description="Exports a country's airports, asks, and publishes them. It needs no model.",
    edges=[
        ("START", choose, {"known": exporting}),
        (exporting, approving, decide, {"yes": publishing, "no": decline}),
        (publishing, announce),
    ],
)
