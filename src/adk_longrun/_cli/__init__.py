"""The `adk-longrun` command."""

from typing import Any

import click

from .._model.errors import JobError, StoreError
from .._model.text import one_line
from . import chat, init, operate, worker


class _Commands(click.Group):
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
        worker.worker,
        operate.jobs,
        operate.show,
        operate.cancel,
        operate.resolve,
        operate.prune,
    ],
)
@click.version_option(package_name="adk-longrun")
def main() -> None:
    """Agents that handle slow work. LONGRUN_DATABASE_URL names the job store."""
