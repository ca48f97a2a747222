"""What the commands that reach the job store share."""

import re
from pathlib import Path
from typing import Any

import click

from .. import Jobs, StoreError
from .._runtime.settings import settings

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class Age(click.ParamType):  # type: ignore[type-arg]  # It is generic only in newer clicks.
    """Gives seconds."""

    name = "age"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        age = re.fullmatch(r"(\d+(?:\.\d+)?) *([smhd])|0", str(value).strip().lower())
        if not age:
            self.fail("give an age such as 30m, 12h or 7d", param, ctx)
        return float(age[1]) * _UNITS[age[2]] if age[1] else 0


def missing_store() -> Path | None:
    """Run in the wrong folder, a command should say so, and not create a store there."""
    from .._store.location import locate, missing_file

    return missing_file(locate(settings().database_url))


def store() -> Jobs:
    if path := missing_store():
        raise StoreError(f"There is no job store at {path}. Run this where the agent runs.")
    return Jobs()
