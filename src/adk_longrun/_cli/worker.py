"""`adk-longrun worker`."""

import signal
import threading
from pathlib import Path

import click

from .. import _runtime
from .loading import FOLDER, load_agents


@click.command()
@click.argument("folder", metavar="AGENTS_DIR", type=FOLDER)
@click.option(
    "--drain-seconds",
    default=60,
    show_default=True,
    type=click.IntRange(min=0),
    help="How long running jobs get to finish after SIGTERM or Ctrl-C.",
)
def worker(folder: Path, drain_seconds: int) -> None:
    """Run the jobs that enqueue-only processes start, and those of processes that died."""
    from .._runtime.core import runnable
    from .._runtime.durable import DurableEngine

    load_agents(folder)
    if not (functions := runnable()):
        raise click.ClickException(f"The agents in {folder} have no @long_running function.")

    stopping = threading.Event()

    def stop(number: int, _: object) -> None:
        stopping.set()
        signal.signal(number, signal.SIG_DFL)  # A second one ends the process at once.

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    engine = DurableEngine(worker=True)
    with _runtime.using(engine, drain_seconds):
        engine.serve()
        click.echo(f"Worker {engine.process_id} is ready on {engine.store.name}, for:")
        click.echo("\n".join(f"  {function.key}" for function in functions))
        stopping.wait()
        click.echo(f"Draining: {len(engine.runs)} running jobs get {drain_seconds} s to finish.")
