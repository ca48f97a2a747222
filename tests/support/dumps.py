"""Restores the dumps of stores and sessions that earlier formats left."""

import sqlite3
from contextlib import closing
from pathlib import Path

FIXTURES = Path(__file__).parents[1] / "fixtures"


def restore(name, path, then=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path)) as database:
        database.executescript((FIXTURES / name).read_text() + then)
