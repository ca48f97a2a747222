import asyncio
import gc
import os
import re

import hypothesis
import pytest
from support.postgres import new_server
from support.processes import Processes
from support.story import WAYS

from adk_longrun import _engine
from adk_longrun._core.clock import timing
from adk_longrun.testing import virtual_time

pytest_plugins = ["adk_longrun.testing.plugin", "pytester"]

SETTINGS = re.compile(r"(GOOGLE|GEMINI|MODEL|LONGRUN|EXPORT|BUILD|VERIFY|COLLEAGUE|SUPPORT|WATCH)_")

# Every run tries the same examples, and a busy machine fails none of them.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """The agents pick their model on import, so a developer's key must be gone before that."""
    os.environ["PYTHON_DOTENV_DISABLED"] = "1"
    for name in filter(SETTINGS.match, list(os.environ)):
        del os.environ[name]


def pytest_collection_finish():
    """Looking for garbage among all that has been imported would take a sixth of the time."""
    gc.freeze()


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, job_store, no_real_models):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def short_timing(monkeypatch):
    """A silent process is soon noticed, here and in forked ones. `make faults` sets REAL_TIMING."""
    if not os.environ.get("REAL_TIMING"):
        monkeypatch.setattr(timing, "heartbeat_seconds", 0.5)
        monkeypatch.setattr(timing, "frozen_seconds", 3)
        monkeypatch.setattr(timing, "lease_seconds", 4)
        monkeypatch.setattr(timing, "lease_renewal_seconds", 0.5)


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


@pytest.fixture(scope="session")
def shared_postgres_server():
    with new_server() as server:
        yield server


@pytest.fixture
def postgres(shared_postgres_server):
    """An empty database."""
    with shared_postgres_server.new_database() as database:
        yield database
        _engine.close()


@pytest.fixture
def postgres_server():
    """For a test that stops or changes the server itself."""
    with new_server() as server:
        yield server
        _engine.close()


@pytest.fixture(params=["sqlite", "postgresql"])
def each_database(request, monkeypatch):
    if request.param == "postgresql":
        monkeypatch.setenv("LONGRUN_DATABASE_URL", request.getfixturevalue("postgres").url)
    return request.param
