"""How a change to a job is said."""

from collections.abc import Callable
from dataclasses import dataclass

from .._model.record import Record
from .._store.transaction import Transaction

#: Takes the record and the time, and gives the new record.
Transition = Callable[[Record, float], Record]


@dataclass
class Edit:
    """A locked job. Set `record` to what a transition returns, and it is saved."""

    transaction: Transaction
    record: Record
    now: float
    #: For the log, if the job fails.
    traceback: str | None = None
