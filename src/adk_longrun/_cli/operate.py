"""The commands that look at and steer the job store. None of them runs a job."""

import asyncio
import json
import re
import time
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .._agents.jobs import Jobs
from .._model.errors import StoreError
from .._model.text import one_line, printable, scrub

if TYPE_CHECKING:
    from rich.table import Table

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def _missing_store() -> Path | None:
    """Run in the wrong folder, a command should say so, and not create a store there."""
    from .._store.database import location

    url = location()
    path = Path(str(url.database))
    return path if url.drivername == "sqlite" and not path.exists() else None


def _store() -> Jobs:
    if path := _missing_store():
        raise StoreError(f"There is no job store at {path}. Run this where the agent runs.")
    return Jobs()


def _json(value: Any, indent: int | None = None) -> str:
    return scrub(json.dumps(value, indent=indent))


@click.command()
@click.option("--watch", is_flag=True, help="Keep refreshing, until Ctrl-C.")
@click.option("--all", "everything", is_flag=True, help="Not only the newest 50 finished jobs.")
@_as_json
def jobs(watch: bool, everything: bool, as_json: bool) -> None:
    """List the jobs."""
    from rich.console import Console
    from rich.live import Live

    def read() -> list[dict[str, Any]]:
        return [] if _missing_store() else asyncio.run(Jobs().list(None if everything else 50))

    if path := _missing_store():
        click.echo(f"There is no job store at {path} yet.", err=True)
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 240
    if watch and console.is_terminal and not as_json:
        with Live(console=console, auto_refresh=False) as live:
            while True:
                live.update(_table(read()), refresh=True)
                time.sleep(0.5)
    while True:
        if as_json:
            click.echo(_json(read()))
        else:
            console.print(_table(read()))
        if not watch:
            return
        time.sleep(1)


def _table(listed: list[dict[str, Any]]) -> "Table":
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for heading in ("JOB", "TOOL", "STATE", "DONE", "ELAPSED"):
        table.add_column(heading, no_wrap=True)
    table.add_column("MESSAGE", overflow="fold")
    for job in listed:
        message = job.get("error") or job["message"]
        elapsed = f"{job['elapsed_seconds']:.0f} s"
        cells = (job["job_id"], job["name"], job["state"], job["progress"], elapsed, message)
        table.add_row(*(one_line(cell, 300) for cell in cells))
    return table


@click.command()
@click.argument("job_id")
@_as_json
def show(job_id: str, as_json: bool) -> None:
    """Show a job, with its whole result, its history and its traceback."""
    job = asyncio.run(_store().get(job_id))
    if as_json:
        click.echo(_json(job, indent=2))
        return
    history, traceback = job.pop("history"), job.pop("traceback")
    del job["created_at"]
    lines = [
        f"{key:16}{value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}"
        for key, value in job.items()
        if value != []
    ]
    for entry in history:
        when = datetime.fromtimestamp(entry["at"]).astimezone().isoformat(" ", "seconds")
        lines.append(f"{'history' if entry is history[0] else '':16}{when}  {entry['event']}")
    click.echo(printable(scrub("\n".join([*lines, *(["", traceback] if traceback else [])]))))


@click.command()
@click.argument("job_id")
def cancel(job_id: str) -> None:
    """Cancel a job."""
    job = asyncio.run(_store().cancel(job_id))
    if job["status"] != "cancelled":
        raise click.ClickException(f"Too late: {job['job_id']} is {job['status']}.")
    click.echo(f"{job['job_id']} is cancelled.")


@click.command()
@click.argument("job_id")
@click.argument("words", metavar="ANSWER", nargs=-1, required=True)
@click.option("--json", "as_json", is_flag=True, help="ANSWER is JSON, not text.")
def resolve(job_id: str, words: tuple[str, ...], as_json: bool) -> None:
    """Answer a person's task."""
    try:
        answer = json.loads(" ".join(words)) if as_json else " ".join(words)
    except ValueError as error:
        raise click.BadParameter(f"it is not JSON: {error}", param_hint="ANSWER") from None
    job = asyncio.run(_store().resolve(job_id, answer))
    click.echo(f"{job['job_id']} is answered.")


@click.command()
@click.option("--older-than", default="7d", show_default=True, help="An age: 0, 90s, 30m, 12h, 7d.")
def prune(older_than: str) -> None:
    """Delete old finished jobs. A result that has not been delivered is never deleted."""
    age = re.fullmatch(r"(\d+(?:\.\d+)?) *([smhd])|0", older_than.strip().lower())
    if not age:
        raise click.BadParameter("give an age such as 30m, 12h or 7d", param_hint="--older-than")
    count = asyncio.run(_store().prune(float(age[1]) * _UNITS[age[2]] if age[1] else 0))
    click.echo(f"Deleted {count} job{'' if count == 1 else 's'}.")
