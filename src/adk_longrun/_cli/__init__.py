"""The `adk-longrun` command."""

import io
import sys
from typing import Any

import click

from .. import JobError, StoreError
from .._core.text import one_line
from . import chat, init, look, operate, serve, worker


class _Commands(click.Group):
    def main(self, *args: Any, **options: Any) -> Any:
        # On Windows a pipe or a file gets a code page, which lacks most characters.
        if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
            sys.stdout.reconfigure(errors="backslashreplace")
        # There click would also expand the wildcards and variables in an answer, even in quotes.
        return super().main(*args, **{"windows_expand_args": False, **options})

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (JobError, StoreError) as error:
            raise click.ClickException(one_line(str(error))) from None


@click.group(
    cls=_Commands,
    commands=[
        init.init,
        chat.chat,
        serve.serve,
        worker.worker,
        look.jobs,
        look.show,
        look.workers,
        operate.cancel,
        operate.resolve,
        operate.retry,
        operate.reassign,
        operate.prune,
        operate.erase,
    ],
)
@click.version_option(package_name="adk-longrun")
def main() -> None:
    """Agents that handle slow work. LONGRUN_DATABASE_URL names the job store."""
