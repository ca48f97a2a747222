"""Restores the dumps of stores and sessions that earlier formats left."""

import re
import shutil
import sqlite3
import time
from contextlib import closing, contextmanager
from pathlib import Path

import sqlalchemy as sa

FIXTURES = Path(__file__).parents[1] / "fixtures"

_TIME = re.compile(r"\b(1798\d{6}\.\d+|1\.798\d+e\+09)\b")
#: Whatever the date, a dump seems to be at least an hour old, so that its waits are over.
_AN_HOUR_AGO = int(time.time()) - 3600


def dump(name):
    shift = _AN_HOUR_AGO - (1_798_943_000 if "-v3" in name else 1_798_545_500)
    text = (FIXTURES / name).read_text()
    return _TIME.sub(lambda found: repr(float(found[0]) + shift), text)


def restore(name, path, then=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as database:
        database.executescript(dump(name) + then)


def install(agent, name):
    restore(f"{name}-sessions.sql", Path("upgraded/.adk/session.db"))
    shutil.copy(FIXTURES.parent / "support" / agent, "upgraded/agent.py")


@contextmanager
def every_state(version, database, job_store, request):
    """Restore the agent, sessions and store of a format. Gives a connection to the store."""
    name = f"every-state-{version}-{database}"
    install(f"upgrade_agent_{version}.py", name)
    url = f"sqlite:///{job_store}"
    if database == "sqlite":
        restore(f"{name}.sql", job_store)
    else:
        server = request.getfixturevalue("postgres")
        server.execute(dump(f"{name}.sql").replace("%", "%%"))
        url = server.url.replace("://", "+psycopg://")
    engine = sa.create_engine(url, poolclass=sa.NullPool, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        yield connection


def contents(store):
    """The rows of each of our tables."""
    names = [name for name in sa.inspect(store).get_table_names() if name.startswith("longrun_")]
    return {
        name: sorted(store.exec_driver_sql(f"SELECT * FROM {name}").mappings(), key=repr)
        for name in names
    }
