"""The errors that users raise and catch. A developer's mistake is a ValueError or a TypeError."""

from typing import Any


class JobError(Exception):
    """A failure in words meant for the model or the user.

    Raise it in a job's body to end the job as `failed` with this message as its `error`.
    `details` is any JSON that helps to explain it, such as the tail of a log.
    """

    def __init__(self, message: str, details: Any = None) -> None:
        super().__init__(message)
        self.details = details


class StoreError(RuntimeError):
    """The job store cannot be used. The message names the store and the cause."""


class StoreUnavailable(StoreError):
    """The database did not answer, and may do so later."""
