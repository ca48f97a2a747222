"""The commands that steer the job store. None of them runs a job."""

import asyncio
import json
import time
from typing import Any

import click

from .._core.text import one_line
from .options import Age, store, whereabouts

_STOP_SECONDS = 2


@click.command()
@click.argument("job_ids", metavar="JOB_ID...", nargs=-1, required=True)
def cancel(job_ids: tuple[str, ...]) -> None:
    """Cancel jobs. A failed one is given up, and its steps are undone."""
    jobs = store()
    for job_id in job_ids:  # A mistyped id cancels nothing.
        asyncio.run(jobs.get(job_id))
    ended = [asyncio.run(jobs.cancel(job_id)) for job_id in job_ids]
    until = time.monotonic() + _STOP_SECONDS
    for job in filter(_is_cancelled, ended):
        hows = {"failed": "had failed, and is given up", "done": "is done, and will not be reused"}
        how = hows.get(job["state"], "is cancelled")
        click.echo(f"{job['job_id']} {how}.")
        while job.get("still_running") and time.monotonic() < until:
            time.sleep(0.1)
            job = asyncio.run(jobs.get(job["job_id"]))
        if job.get("still_running"):
            click.echo(
                "Its body has not stopped yet. It keeps its slot until it does, or until you "
                f"restart {one_line(whereabouts(job['worker']))}.",
                err=True,
            )
    late = [f"{j['job_id']} is {j['status']}" for j in ended if not _is_cancelled(j)]
    if late:
        raise click.ClickException(f"Too late: {', '.join(late)}.")


def _is_cancelled(job: dict[str, Any]) -> bool:
    return job["status"] == "cancelled" or "cancelled_by" in job


@click.command()
@click.argument("job_id")
@click.argument("words", metavar="ANSWER", nargs=-1, required=True)
@click.option("--question-id", help="Refuse the answer unless the job still asks this question.")
@click.option("--who", help="Record who has answered.")
@click.option("--json", "as_json", is_flag=True, help="ANSWER is JSON, not text.")
def resolve(
    job_id: str, words: tuple[str, ...], question_id: str | None, who: str | None, as_json: bool
) -> None:
    """Answer a person's task or a job's question."""
    try:
        answer = json.loads(" ".join(words)) if as_json else " ".join(words)
    except (ValueError, RecursionError) as error:
        raise click.BadParameter(f"it is not JSON: {error}", param_hint="ANSWER") from None
    job = asyncio.run(store().resolve(job_id, answer, question_id, who=who))
    click.echo(f"{job['job_id']} is answered.")


@click.command()
@click.argument("job_id")
@click.option("--force", is_flag=True, help="Retry even though that may not be safe.")
def retry(job_id: str, force: bool) -> None:
    """Start a new job that carries on from a failed one's finished steps.

    For a cancelled job whose undo or clean-up has failed, try that again.
    """
    job = asyncio.run(store().retry(job_id, force=force))
    if _is_cancelled(job):
        click.echo(f"{job['job_id']} is queued, to undo its steps and clean up.")
    else:
        click.echo(f"{job['job_id']} is queued, to carry on from {job['retry_of']}.")


@click.command()
@click.argument("old")
@click.argument("new")
def reassign(old: str, new: str) -> None:
    """Hand the open and failed jobs of the function named OLD to the one named NEW."""
    try:
        count = asyncio.run(store().reassign(old, new))
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="NEW") from None
    if not count:
        raise click.ClickException(
            f"No open or failed job has the function {one_line(old)}. "
            "`adk-longrun show JOB_ID` gives a job's function."
        )
    click.echo(f"Handed {count} job{'' if count == 1 else 's'} to {new}.")


@click.command()
@click.option(
    "--older-than",
    type=Age(),
    default="7d",
    show_default=True,
    help="Such as 0, 90s, 30m, 12h, 7d.",
)
@click.option("--abandoned", is_flag=True, help="Also delete results that were never delivered.")
def prune(older_than: float, abandoned: bool) -> None:
    """Delete old finished jobs. An undelivered result stays, unless you give --abandoned."""
    _say_deleted(asyncio.run(store().prune(older_than, abandoned=abandoned)))


@click.command()
@click.option("--app", required=True, help="The agent's or app's name.")
@click.option("--user", required=True)
@click.option("--session", help="Only this session's jobs.")
def erase(app: str, user: str, session: str | None) -> None:
    """Cancel and delete a user's jobs, with their arguments, results, steps and stored files."""
    count = asyncio.run(store().erase(app=app, user=user, session=session))
    _say_deleted(count)
    if not count:
        click.echo(
            "Check the names: `adk-longrun show JOB_ID` gives a job's app and user.", err=True
        )


def _say_deleted(count: int) -> None:
    click.echo(f"Deleted {count} job{'' if count == 1 else 's'}.")
