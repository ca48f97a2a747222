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
    """The threads and timers that an engine runs on: real ones, or those of virtual time."""

    database: Database
    process_id: str
    #: Where users' code runs.
    threads: Threads
    #: The settings that it was opened with. None for virtual time, which ignores them.
    opened_with: Settings | None
    #: The base of callback URLs when no public URL is set.
    stand_in_url: str | None
    #: False if it leaves every job to workers.
    runs_jobs: bool
    max_jobs: int | None

    @property
    def is_taking_jobs(self) -> bool: ...

    def soon(self, work: Callable[[], object]) -> None:
        """Call `work` on the event loop of the attempts. Safe from any thread."""

    def executor(self, function: JobFunction, run_input: RunInput, channel: Channel) -> Executor:
        """What runs one body."""

    def on_change(self, change: Change) -> None:
        """A job may have a new due time, or a queue may have a job to take."""

    def keep_leases(self) -> None:
        """Keep calling `SharedSessions.renew_due`, at the intervals that it returns."""

    def serve(self) -> None:
        """Begin to take jobs. Until then, the engine only reads and changes them."""

    def take_no_more(self) -> None:
        """Leave the jobs that have not begun to other processes."""

    def close(self, drain_seconds: float) -> None:
        """Stop, after giving running jobs this long to end."""
