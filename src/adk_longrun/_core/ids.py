"""The ids of jobs, and of their rounds and branches."""

import hashlib
import json
import re
import secrets
from typing import Any

JOB_ID = re.compile(r"job-[0-9a-f]{12}")
_OF_A_PART = re.compile(rf"({JOB_ID.pattern})(?:-r\d+|-(b[0-9a-f]{{12}}))?")


def new_job_id() -> str:
    return f"job-{secrets.token_hex(6)}"


def digest(value: Any) -> str:
    """A short fingerprint of a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def branch_tag(round: int, branch: str) -> str:
    """A short name for one branch of a `map`.

    It ends the branch's `job.id` and callback URL, and marks the signals that are sent to those.
    """
    return f"b{digest([round, branch])[:12]}"


def split_id(id: str) -> tuple[str, str | None]:
    """Split a `job.id` into the job's id and any branch tag. Other text is returned whole."""
    found = _OF_A_PART.fullmatch(id)
    return (found[1], found[2]) if found else (id, None)
