"""The build targets, from the TOML file that BUILD_CONFIG names."""

import math
import os
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import charset_normalizer

from adk_longrun import JobError


@dataclass
class Target:
    name: str
    folder: Path
    steps: list[list[str]]
    config: Path
    #: What the user is asked before the last step, if anything.
    confirm: str | None = None


def load() -> dict[str, Target]:
    named = os.environ.get("BUILD_CONFIG", "").strip()
    path = Path(named).expanduser().absolute() if named else Path(__file__).with_name("builds.toml")
    try:
        targets = _parse(_read(path)).get("targets")
        if not targets or not isinstance(targets, dict):
            raise ValueError("it has no [targets.NAME] table")
        return {name: _target(name, fields, path) for name, fields in targets.items()}
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise JobError(f"Cannot use the build config {path}: {cause}.") from error


def known_target(wanted: str) -> str:
    names = list(load())
    alike = [name for name in names if name.casefold() == wanted.strip().casefold()]
    if wanted not in names and len(alike) != 1:
        raise ValueError(f"{wanted[:60]!r} is not a target. The targets are: {', '.join(names)}")
    return wanted if wanted in names else alike[0]


def _read(path: Path) -> str:
    # PowerShell writes UTF-16. With no threshold, a text is never refused for looking odd.
    text = charset_normalizer.from_path(
        path, cp_isolation=["utf_8", "utf_16"], threshold=math.inf
    ).best()
    if text is None or "\0" in str(text):
        raise ValueError("it is neither UTF-8 nor UTF-16 with a byte order mark. Save it as UTF-8")
    return str(text)


def _parse(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        if not (place := re.search(r"at line (\d+)", str(error))):
            raise
        # In ASCII, a pasted no-break space or curly quote stands out.
        line = text.split("\n")[int(place[1]) - 1]
        raise ValueError(f"{error}: {line[:120]!a}") from error


def _target(name: str, fields: Any, path: Path) -> Target:
    match fields:
        case {"steps": [_, *_] as steps, **others} if all(map(_is_command, steps)):
            folder, confirm = others.pop("cwd", ""), others.pop("confirm", None)
        case _:
            example = 'steps = [["make", "all"], ["make", "test"]]'
            raise ValueError(f"the target {name!r} needs a list of commands, like {example}")
    if others:
        raise ValueError(f"the target {name!r} has the unknown key {next(iter(others))!r}")
    if not isinstance(folder, str):
        raise ValueError(f"the cwd of the target {name!r} must be a path in quotes")
    if confirm is not None and not (isinstance(confirm, str) and confirm.strip()):
        raise ValueError(f'the confirm of the target {name!r} must be a question, like "Publish?"')
    folder = path.parent / Path(folder).expanduser()
    return Target(name, folder, list(steps), path, confirm and confirm.strip())


def _is_command(step: Any) -> bool:
    return isinstance(step, list) and bool(step) and all(isinstance(word, str) for word in step)
