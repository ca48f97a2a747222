"""Turns the `database_url` setting into a URL that SQLAlchemy can open."""

import functools
import logging
import os
import re
import stat
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from .._core.errors import StoreError
from .._core.redaction import scrub
from .._core.text import one_line

_DEFAULT = Path(".adk/longrun.db")
_EXPECTED = "a SQLite path, sqlite:///path or postgresql://user:password@host/database"
# What was surely meant as a server's address: libpq's keywords, or a URL that lost a slash.
_NOT_A_PATH = re.compile(
    r"(^|\s)(host|hostaddr|dbname|user|service)\s*=|password\s*=|^(postgres(ql)?|sqlite)(\+\w+)?:"
)
# Options that tune asyncpg's caches, and mean nothing to another driver.
_OF_ASYNCPG = ("prepared_statement_cache_size", "statement_cache_size")
# SQLite's limit and the file system's, less the "-journal" that SQLite adds.
_MAX_PATH_BYTES = 504
_MAX_NAME_BYTES = 247

_temporary: set[str] = set()

logger = logging.getLogger("adk_longrun")


def locate(setting: str) -> sa.URL:
    wrong = StoreError(f"LONGRUN_DATABASE_URL must be {_EXPECTED}.")
    if "\0" in setting:
        raise wrong
    if "://" not in setting:
        if _NOT_A_PATH.search(setting):
            raise wrong
        url = sa.URL.create("sqlite", database=setting or str(_default_path(Path.cwd())))
    else:
        try:
            url = sa.make_url(setting)
        except (sa.exc.ArgumentError, ValueError):
            raise wrong from None
    backend = url.drivername.partition("+")[0]
    if backend in ("postgres", "postgresql"):
        if "@" in (url.host or ""):  # Part of the password would be reported as the host.
            raise StoreError("Write the @ in LONGRUN_DATABASE_URL's password as %40.")
        return url.set(drivername="postgresql+psycopg", query=_libpq_options(url))
    if backend != "sqlite" or not url.database or url.database == ":memory:":
        raise StoreError(f"LONGRUN_DATABASE_URL must be {_EXPECTED}, not {scrub(str(url))}.")
    try:
        return sa.URL.create("sqlite", database=str(_usable_path(url.database)))
    except (OSError, RuntimeError, ValueError) as error:
        cause = one_line(getattr(error, "strerror", None) or str(error), 200).rstrip(".")
        raise StoreError(
            f"The job store {one_line(url.database, 200)} cannot be used: {cause}. "
            "Set LONGRUN_DATABASE_URL to another path."
        ) from None


def _libpq_options(url: sa.URL) -> dict[str, Any]:
    """The URL may have been written for asyncpg, which ADK's sessions often use."""
    from psycopg.pq import Conninfo

    options = {key: value for key, value in url.query.items() if key not in _OF_ASYNCPG}
    if "ssl" in options:
        mode = str(options.pop("ssl")).lower()
        options.setdefault("sslmode", {"true": "verify-full", "false": "disable"}.get(mode, mode))
    known = {each.keyword.decode() for each in Conninfo.get_defaults()}
    unknown = sorted(options.keys() - known)
    if unknown:
        raise StoreError(
            f"LONGRUN_DATABASE_URL has the option {one_line(unknown[0], 60)!r}, which PostgreSQL's "
            "libpq does not know. Remove it, or use libpq's name for it."
        )
    return options


def _usable_path(given: str) -> Path:
    path = Path(given).expanduser().resolve()
    if len(str(path).encode()) > _MAX_PATH_BYTES or len(path.name.encode()) > _MAX_NAME_BYTES:
        raise ValueError("its path is too long")
    with suppress(FileNotFoundError):
        if not stat.S_ISREG(path.stat().st_mode):
            raise ValueError("SQLite is unable to open what is not a file")
    return path


def is_temporary(path: str) -> bool:
    return path in _temporary


@functools.cache
def _default_path(folder: Path) -> Path:
    path = folder / _DEFAULT
    nearest = path.parent if os.path.lexists(path.parent) else folder
    if os.path.lexists(path) or (nearest.is_dir() and os.access(nearest, os.W_OK)):
        return path
    temporary = Path(tempfile.mkdtemp(prefix="adk-longrun-"), _DEFAULT.name).resolve()
    _temporary.add(str(temporary))
    logger.warning(
        "%s is not writable, so jobs are kept in %s and will not outlive this process. "
        "Set LONGRUN_DATABASE_URL to keep them.",
        nearest,
        temporary,
    )
    return temporary
