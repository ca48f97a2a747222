"""The commands that look at the job store."""

import asyncio
import json
import time
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, get_args

import click

from .._core.journal import RETURNED, label_of
from .._core.record import State
from .._core.redaction import scrub
from .._core.text import bounded, one_line, printable
from .._engine import missing_store
from .options import Age, processes, store, whereabouts

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

_as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
#: On a narrower terminal, a job's arguments and message go under its other facts.
_WIDE = 150
_QUIET_SECONDS = 30


def _json(value: Any, indent: int | None = None) -> str:
    return scrub(json.dumps(value, indent=indent), wide=False)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _when(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).astimezone().isoformat(" ", "seconds")


def _span(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"


def _console() -> "Console":
    from rich.console import Console

    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 500
    return console


def _table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> "Table":
    """The first column is an id, which is never cut. A cell that is a list has a line for each."""
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, no_wrap=heading == headings[0], overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    return table


def _cell(value: Any) -> str:
    lines = filter(None, value) if isinstance(value, list) else [value]
    return "\n".join(one_line(str(line), 400, wide=False) for line in lines)


@click.command()
@click.option(
    "--state",
    "states",
    multiple=True,
    type=click.Choice(get_args(State), case_sensitive=False),
    help="It may be given more than once.",
)
@click.option("--app", help="Only this agent's or app's jobs.")
@click.option("--user", help="Only this user's jobs.")
@click.option("--tenant", help="Only this tenant's jobs.")
@click.option("--function", help="A tool's name, or a function's name in the store.")
@click.option("--older-than", "older_than_seconds", type=Age(), help="Such as 90s, 30m, 12h, 7d.")
@click.option("--newer-than", "newer_than_seconds", type=Age())
@click.option("--watch", is_flag=True, help="Keep refreshing, until Ctrl-C.")
@click.option("--all", "everything", is_flag=True, help="Not only the newest 50 finished jobs.")
@_as_json
def jobs(
    states: Sequence[str | None], watch: bool, everything: bool, as_json: bool, **filters: Any
) -> None:
    """List the jobs."""
    from rich.live import Live

    def read() -> list[dict[str, Any]]:
        if missing_store():
            return []
        found = {
            job["job_id"]: job
            for state in states or (None,)
            for job in asyncio.run(store().list(None if everything else 50, state=state, **filters))
        }
        return sorted(found.values(), key=lambda job: job["created_at"])

    def table() -> "Table":
        return _jobs_table(read(), console.width)

    name = missing_store()
    if name:
        click.echo(f"There is no job store at {name} yet.", err=True)
    console = _console()
    if watch and console.is_terminal and not as_json:
        with Live(console=console, auto_refresh=False) as live:
            while True:
                live.update(table(), refresh=True)
                time.sleep(0.5)
    while True:
        if as_json:
            click.echo(_json(read()))
        else:
            console.print(table())
        if not watch:
            return
        time.sleep(1)


def _jobs_table(found: list[dict[str, Any]], width: int) -> "Table":
    has_queued = any(job["state"] == "queued" for job in found)
    runnable = {name for each in processes() for name in each["functions"]} if has_queued else set()
    rows = [_job_row(job, runnable) for job in found]
    headings = ("JOB", "TOOL", "STATE", "DONE", "ELAPSED", "USER", "ARGUMENTS", "MESSAGE")
    if width >= _WIDE:
        return _table(headings, rows)
    stacked = [(job, [", ".join(facts), args, message]) for job, *facts, args, message in rows]
    return _table(("JOB", ", ".join(headings[1:-2])), stacked)


def _job_row(job: dict[str, Any], runnable: set[str]) -> Sequence[str]:
    args = ", ".join(f"{key}={_text(value)}" for key, value in job["args"].items())
    message = job.get("error") or job["message"]
    if job["state"] == "done":
        message = one_line(_text(bounded(job["result"])[0]), 120, wide=False)
    elif holders := job.get("slots_held_by"):
        message += f" Behind {', '.join(holders)}."
    elif job["state"] == "queued" and job["function"] not in runnable:
        message += " No running process has it."
    elif job.get("quiet_seconds", 0) >= _QUIET_SECONDS:
        message = f"Quiet for {_span(job['quiet_seconds'])}. {message}"
    elif problem := job.get("last_poll_error"):
        message += f" Last check: {problem}"
    if job.get("still_running"):
        message += f" Its body has not stopped, and holds a slot on {whereabouts(job['worker'])}."
    if job.get("undo") in ("owed", "failed"):
        message += f" Undo: {job['undo']}."
    if job.get("cleanup"):
        message += f" Clean-up: {job['cleanup']}."
    elapsed = _span(job["elapsed_seconds"])
    facts = (job["job_id"], job["name"], job["state"], job["progress"], elapsed, job["user"])
    return *facts, one_line(args, 60), message


@click.command()
@click.argument("job_id")
@_as_json
def show(job_id: str, as_json: bool) -> None:
    """Show a job, with its whole result, steps, log, worker, history and traceback."""
    job = asyncio.run(store().get(job_id))
    if as_json:
        click.echo(_json(job, indent=2))
        return
    if "worker" in job:
        job["worker"] = whereabouts(job["worker"])
    if "waits_until" in job:
        job["waits_until"] = _when(job["waits_until"])
    del job["created_at"]
    traceback = job.pop("traceback")
    blocks = {
        "steps": list(map(_step_line, job.pop("steps", ()))),
        "log": job.pop("log", "").splitlines(),
        "history": [f"{_when(each['at'])}  {each['event']}" for each in job.pop("history")],
    }
    fields = {key: _text(value).splitlines() for key, value in job.items() if value != []}
    lines = [
        f"{'' if count else key:16}{line}"
        for key, block in (fields | blocks).items()
        for count, line in enumerate(block)
    ]
    text = "\n".join([*lines, *(["", traceback] if traceback else [])])
    click.echo(printable(scrub(text, wide=False)))


def _step_line(step: dict[str, Any]) -> str:
    name = step["name"] if step["kind"] == "step" else f"{step['kind']} {step['name']}"
    if "branch" in step:
        branch = label_of(step["branch"])
        name = branch if step["name"] == RETURNED else f"{branch} {name}"
    if "batch" in step:
        name += f" and the next {step['batch'] - 1}"
    facts = (
        "item",
        "question",
        "answer",
        "answered_by",
        "who",
        "failed_tries",
        "error",
        "undo_error",
    )
    notes = "".join(f", {key}: {_text(step[key])}" for key in facts if key in step)
    return one_line(f"{_when(step['began_at'])}  {name}: {step['state']}{notes}", wide=False)


@click.command()
@_as_json
def workers(as_json: bool) -> None:
    """List the processes that run jobs: workers, and agents that run their own."""
    store()
    found = processes()
    if as_json:
        click.echo(_json(found))
        return
    rows = [
        (
            each["id"],
            each["kind"],
            f"{each['host']}:{each['pid']}",
            f"{len(each['jobs'])}/{each['max_jobs']}" if each["max_jobs"] else len(each["jobs"]),
            f"{_span(max(0, time.time() - each['beat_at']))} ago",
            ", ".join(each["functions"]),
        )
        for each in found
    ]
    _console().print(_table(("WORKER", "KIND", "HOST", "JOBS", "SEEN", "FUNCTIONS"), rows))
