import asyncio
import os
import re

import pytest
from support.postgres import Postgres
from support.processes import Processes, need
from support.story import WAYS

from adk_longrun.testing import virtual_time

pytest_plugins = ["adk_longrun.testing.plugin", "pytester"]

SETTINGS = re.compile(r"(GOOGLE|GEMINI|MODEL|LONGRUN|EXPORT|BUILD|VERIFY|COLLEAGUE|SUPPORT|WATCH)_")


def pytest_configure(config):
    """The agents pick their model on import, so a developer's key must be gone before that."""
    os.environ["PYTHON_DOTENV_DISABLED"] = "1"
    for name in filter(SETTINGS.match, list(os.environ)):
        del os.environ[name]


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, job_store, no_real_models):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["dbos", "memory"])
def on_each_engine(request):
    """Runs an async function on the real engine, and on the one that virtual time uses."""
    return lambda test: asyncio.run(test()) if request.param == "dbos" else virtual_time(test)()


@pytest.fixture(params=WAYS)
def way(request):
    return request.param


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as started:
        yield started


@pytest.fixture
def postgres():
    with Postgres(need("initdb", Postgres.search_path())) as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def each_database(request, monkeypatch):
    if request.param == "postgresql":
        monkeypatch.setenv("LONGRUN_DATABASE_URL", request.getfixturevalue("postgres").url)
    return request.param
