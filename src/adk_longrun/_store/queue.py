"""The queues in which jobs wait for a process, and for a slot under their limits.

A function has two. Jobs that need a slot wait in the first. The second has no limit, and is for
the jobs that hold their slot already or have only to clean up.
"""

import threading
import time
from typing import Protocol

from .._core.limits import Limits
from .._core.record import Place, Record
from .transaction import Transaction

_LIMITED = "job"
_UNLIMITED = "free"
_LOCAL = "local"


class Queue(Protocol):
    """Each change is part of the caller's transaction."""

    def put(self, transaction: Transaction, place: Place, record: Record) -> None:
        """Add a job to a queue. A job that was interrupted goes ahead of those that were not."""

    def take(self, transaction: Transaction, name: str, limits: Limits, room: int) -> list[str]:
        """Turn the oldest places into slots, as far as the limits allow. Gives their ids.

        Raises `QueueBusy` if another process is doing the same.
        """

    def remove(self, transaction: Transaction, place: Place, *, is_slot: bool) -> None:
        """Delete a place or a slot.

        A place that another process is taking is left for that one to delete.
        """

    def move(self, transaction: Transaction, slot: Place, name: str) -> None:
        """Count a slot against another queue's limits."""


class QueueBusy(Exception):
    """Another process is taking jobs from the queue just now."""

    pass


def slots_of(record: Record) -> str:
    """The name of the queue whose limits apply to a job. A closure has one in each process."""
    if not record.code.process_local:
        return f"{_LIMITED}:{record.function}"
    limits = record.options.limits
    return (
        f"{_LOCAL}:{record.run.worker}/{limits.concurrency}/{limits.per_tenant}/{record.function}"
    )


def queue_of(record: Record) -> str:
    """The name of the queue in which a runnable job waits."""
    return f"{_UNLIMITED}:{record.function}" if record.is_past_limits else slots_of(record)


def function_of(name: str) -> str:
    return name.partition(":")[2]


def is_unlimited(name: str) -> bool:
    return name.startswith(f"{_UNLIMITED}:")


def is_local(name: str) -> bool:
    return name.startswith(f"{_LOCAL}:")


_numbering = threading.Lock()
_last_number = 0


def new_place(record: Record, *, has_runner: bool = False) -> Place:
    # The time comes first because DBOS breaks ties in a queue's order by id. It always rises,
    # although the clock of Windows may stand still for 16 ms.
    global _last_number
    with _numbering:
        number = _last_number = max(time.time_ns(), _last_number + 1)
    return Place(id=f"{number:020d}-{record.id}", queue=queue_of(record), has_runner=has_runner)


def job_of(place_id: str) -> str:
    return place_id.partition("-")[2]
