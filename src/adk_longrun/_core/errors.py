"""The library's errors. A developer's mistake is a ValueError or a TypeError."""

from typing import Any


class JobError(Exception):
    """A failure in words meant for the model or the user.

    Raise it in a job's body to end the job as `failed` with this message as its `error`.
    `details` is any JSON that helps to explain it, such as the tail of a log.
    """

    details: Any = None

    def __init__(self, message: str, details: Any = None) -> None:
        super().__init__(message)
        self.details = details


class JobNotFound(JobError):
    """No job has this id, or the job belongs to another conversation."""

    @classmethod
    def named(cls, job_id: str) -> "JobNotFound":
        return cls(f"There is no job {job_id[:60]!r}.")


class JobRefused(JobError):
    """The job's state or a limit does not allow the request. Nothing has changed."""


class InvalidAnswer(JobRefused):
    """The answer is not one of the choices. The question is still open."""


class InboxFull(Exception):
    """Too many of a session's messages are waiting for their turn. The router answers 429."""


class StoreError(RuntimeError):
    """The job store cannot be used. The message names the store and the cause."""


class StoreUnavailable(StoreError):
    """The database did not answer, and may do so later."""


class StoreFull(StoreUnavailable):
    """The database has no room for a write."""
