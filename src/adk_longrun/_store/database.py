"""Reads the settings, and opens the database that they name."""

import os
from pathlib import Path

import sqlalchemy as sa
from dotenv import dotenv_values, find_dotenv

from .._model.errors import StoreError
from .._model.text import scrub
from .store import Store

_EXPECTED = "a SQLite path, sqlite:///path or postgresql://user:password@host/database"


def setting(name: str) -> str:
    """The real environment wins over the nearest .env, which is read but not loaded."""
    value = os.environ.get(name)
    disabled = os.environ.get("PYTHON_DOTENV_DISABLED", "").lower() in ("1", "true", "yes")
    if value is None and not disabled and (path := find_dotenv(usecwd=True)):
        value = dotenv_values(path, encoding="utf-8-sig").get(name)
    return (value or "").strip()


def enqueue_only() -> bool:
    value = setting("LONGRUN_ENQUEUE_ONLY").lower()
    if value not in ("", "0", "false", "no", "off", "1", "true", "yes", "on"):
        raise StoreError(f"LONGRUN_ENQUEUE_ONLY must be true or false, not {value!r}.")
    return value in ("1", "true", "yes", "on")


def location() -> sa.URL:
    text = setting("LONGRUN_DATABASE_URL")
    if "://" not in text:
        if "password=" in text:
            raise StoreError(f"LONGRUN_DATABASE_URL must be {_EXPECTED}.")
        url = sa.URL.create("sqlite", database=text or ".adk/longrun.db")
    else:
        try:
            url = sa.make_url(text)
        except (sa.exc.ArgumentError, ValueError):
            raise StoreError(f"LONGRUN_DATABASE_URL must be {_EXPECTED}.") from None
    backend = url.drivername.partition("+")[0]
    if backend in ("postgres", "postgresql"):
        if "@" in (url.host or ""):  # Part of the password would be reported as the host.
            raise StoreError("Write the @ in LONGRUN_DATABASE_URL's password as %40.")
        return url.set(drivername="postgresql+psycopg")
    if backend != "sqlite" or not url.database or url.database == ":memory:":
        raise StoreError(f"LONGRUN_DATABASE_URL must be {_EXPECTED}, not {scrub(str(url))}.")
    return sa.URL.create("sqlite", database=str(Path(url.database).expanduser().resolve()))


def connect(url: sa.URL) -> Store:
    if url.drivername == "sqlite":
        path = Path(str(url.database))
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StoreError(f"The job store {path} cannot be created: {error}") from None
        return Store(sa.create_engine(url, connect_args={"timeout": 30}), str(path))
    # Every writer needs one lock, so the server ends the transaction of a process that froze.
    options = f"{url.query.get('options', '')} -c idle_in_transaction_session_timeout=5000"
    database = sa.create_engine(
        url, pool_pre_ping=True, connect_args={"connect_timeout": 5, "options": options}
    )
    return Store(database, scrub(str(url.set(drivername="postgresql"))))
