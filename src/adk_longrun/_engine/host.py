"""What differs between a real process and virtual time."""

from collections.abc import Callable
from typing import Protocol

from .._core.function import JobFunction
from .._core.queries import Change
from .._execution.channel import Channel, Executor, RunInput
from .._execution.threads import Threads
from .._store.database import Database
from .settings import Settings


class Host(Protocol):
    """Where an engine's work runs, and what tells it that time has passed."""

    database: Database
    process_id: str
    #: Where users' code runs.
    threads: Threads
    #: None if it takes no notice of the settings.
    opened_with: Settings | None
    #: Serves for callback URLs when no public URL is set.
    stand_in_url: str | None
    #: False if it leaves every job to workers.
    runs_jobs: bool
    max_jobs: int | None

    @property
    def is_taking_jobs(self) -> bool: ...

    def soon(self, work: Callable[[], object]) -> None:
        """Do it on the event loop of the attempts. Safe from any thread."""

    def executor(self, function: JobFunction, run_input: RunInput, channel: Channel) -> Executor:
        """What runs one body."""

    def on_change(self, change: Change) -> None:
        """A job may have a new due time, or a queue may have a job to take."""

    def keep_leases(self) -> None:
        """Call `Sessions.renew_due` for as long as it asks to be called."""

    def serve(self) -> None:
        """Begin to take jobs. Until then the engine only reads and steers them."""

    def take_no_more(self) -> None:
        """Leave the jobs that have not begun to other processes."""

    def close(self, drain_seconds: float) -> None:
        """Stop, after giving running jobs this long to end."""
