"""What the commands that reach the job store share."""

import asyncio
import re
from typing import Any

import click

from .. import Jobs, StoreError, _engine

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class Age(click.ParamType):  # type: ignore[type-arg]  # It is generic only in newer clicks.
    """An age such as 30d, which it converts to seconds."""

    name = "age"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        age = re.fullmatch(r"(\d+(?:\.\d+)?) *([smhd])|0", str(value).strip().lower())
        if not age:
            self.fail("give an age such as 30m, 12h or 7d", param, ctx)
        return float(age[1]) * _UNITS[age[2]] if age[1] else 0


def store() -> Jobs:
    """The job store. In the wrong folder or with a mistyped URL, it fails and creates no store."""
    name = _engine.missing_store()
    if name:
        raise StoreError(
            f"There is no job store at {name}. "
            "Run this where the agent runs, or with its LONGRUN_DATABASE_URL."
        )
    return Jobs()


def processes() -> list[dict[str, Any]]:
    engine = asyncio.run(_engine.get())
    return [each for each in engine.store.processes() if "kind" in each]


def whereabouts(process_id: str) -> str:
    """A process's id, and where to find it."""
    for each in processes():
        if each["id"] == process_id:
            return f"{process_id} ({each['kind']} on {each['host']}, pid {each['pid']})"
    return process_id
