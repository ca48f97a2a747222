"""`adk-longrun worker`."""

import logging
import signal
import threading
import time
from pathlib import Path

import click

from .. import _engine
from .._engine.registry import registry
from .loading import FOLDER_OR_SCRIPT, load_agents


@click.command()
@click.argument("folder", metavar="AGENTS_DIR", type=FOLDER_OR_SCRIPT)
@click.option(
    "--drain-seconds",
    default=60,
    show_default=True,
    type=click.IntRange(min=0),
    help="How long running jobs get to finish after SIGTERM or Ctrl-C.",
)
@click.option("--max-jobs", type=click.IntRange(min=1), help="The most jobs to run at once.")
def worker(folder: Path, drain_seconds: int, max_jobs: int | None) -> None:
    """Run the jobs that enqueue-only processes start, and those of processes that died.

    In place of AGENTS_DIR, give a Python file that has an `app` or a `root_agent`.
    """
    from .._engine.durable import durable_engine

    load_agents(folder)
    functions = registry.runnable()
    if not functions:
        raise click.ClickException(
            f"The agents in {folder} have no @long_running function that a worker can run. "
            "A closure or a bound method needs a name=."
        )

    logger = logging.getLogger("adk_longrun")
    logger.setLevel(logger.level or logging.INFO)
    if not logger.hasHandlers():  # The agents' own code may have set up logging.
        handler = logging.StreamHandler()
        logger.addHandler(handler)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))

    stopping = threading.Event()

    def stop(number: int, _: object) -> None:
        stopping.set()
        signal.signal(number, signal.SIG_DFL)  # A second signal ends the process at once.

    for number in signal.Signals:
        if number.name in ("SIGTERM", "SIGINT", "SIGBREAK"):  # The last is Windows's Ctrl-Break.
            signal.signal(number, stop)
    engine = durable_engine(worker=True, max_jobs=max_jobs)
    with _engine.using(engine, drain_seconds):
        engine.host.serve()
        click.echo(f"Worker {engine.process_id} is ready on {engine.store.name}, for:")
        click.echo("\n".join(f"  {name}" for name in functions))
        while not stopping.is_set():
            time.sleep(0.2)  # On Windows, no signal is handled during `stopping.wait()`.
        engine.host.take_no_more()
        running = len(engine.dispatcher.attempts)
        click.echo(f"Draining: {running} running jobs get {drain_seconds} s to finish.")
