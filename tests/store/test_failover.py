"""PostgreSQL fails over, on two real servers with streaming replication."""

import asyncio
import threading
from contextlib import closing, nullcontext

import pytest
import sqlalchemy as sa
from support.jobs import history, reaches, start
from support.postgres import Address, new_server, pgbouncer
from support.processes import until
from support.serving import eventually

from adk_longrun import Jobs, _engine, configure, long_running
from adk_longrun._core.errors import StoreUnavailable
from adk_longrun._store.database import Database
from adk_longrun._store.liveness import AdvisoryLocks, Processes
from adk_longrun._store.location import locate

# DBOS holds advisory locks too, for chores that we do not rely on, but only within transactions.
LOCKS = (
    "SELECT 1 FROM pg_locks JOIN pg_stat_activity USING (pid) "
    "WHERE locktype = 'advisory' AND state = 'idle'"
)
LISTENERS = "SELECT 1 FROM pg_stat_activity WHERE starts_with(query, 'LISTEN')"
IS_SETTLED = "SELECT now() - pg_postmaster_start_time() > interval '4 seconds'"

released = threading.Event()


@long_running(check_ins=None)
def held() -> str:
    """It is not restartable, so it fails if its process is taken for dead."""
    released.wait(120)
    return "held"


@long_running(concurrency=1)
def queued() -> str:
    return "queued"


@pytest.fixture
def primary(postgres_server):
    return postgres_server


@pytest.fixture
def standby(primary):
    released.clear()
    with new_server(primary) as server:
        yield server
        released.set()
        _engine.close()


@pytest.fixture
def address(primary):
    with Address(primary) as address:
        yield address


@pytest.fixture(params=["directly", "through PgBouncer"])
def url(request, primary, address):
    is_direct = request.param == "directly"
    with nullcontext(address.url) if is_direct else pgbouncer(primary, address.port) as url:
        yield url
        released.set()
        _engine.close()


def replicated(primary, standby):
    [(sent,)] = primary.execute("SELECT CAST(pg_current_wal_flush_lsn() AS text)")
    return eventually(lambda: standby.execute(f"SELECT pg_last_wal_replay_lsn() >= '{sent}'")[0][0])


async def carries_on(job_id, old, new, caplog):
    """The lock and the listener are on the new primary, and old and new jobs end well."""
    await eventually(lambda: new.execute(LOCKS) and new.execute(LISTENERS), 15)
    await eventually(lambda: not old.execute(LOCKS), 15)
    await eventually(lambda: not old.execute(LISTENERS), 15)
    assert (await reaches(await start(queued), "done"))["result"] == "queued"
    released.set()
    job = await reaches(job_id, "done")
    assert (job["result"], history(job).count("running")) == ("held", 1)
    assert "damaged" not in caplog.text


async def test_the_old_primary_returns_as_a_standby_before_the_address_moves(
    primary, standby, address, url, caplog
):
    configure(database_url=url)
    await reaches(await start(queued), "done")
    await reaches(job_id := await start(held), "running")
    await replicated(primary, standby)
    primary.stop()
    standby.promote()
    primary.start_as_standby_of(standby)
    meanwhile = asyncio.create_task(start(queued))
    await asyncio.sleep(4)
    address.server = standby
    await reaches(await meanwhile, "done")
    await carries_on(job_id, primary, standby, caplog)


async def test_the_old_primary_turns_read_only_and_keeps_its_connections(
    primary, standby, address, caplog
):
    configure(database_url=address.url)
    await reaches(await start(queued), "done")
    await reaches(job_id := await start(held), "running")
    primary.execute("ALTER SYSTEM SET default_transaction_read_only = on")
    primary.execute("SELECT pg_reload_conf()")
    await eventually(lambda: "read-only" in caplog.text)
    await replicated(primary, standby)
    standby.promote()
    address.server = standby
    await carries_on(job_id, primary, standby, caplog)


def test_no_lock_is_taken_through_an_old_connection_to_a_demoted_server(primary):
    with closing(Database(locate(primary.url))) as database:
        database.rows(sa.select(1))
        primary.execute("ALTER SYSTEM SET default_transaction_read_only = on")
        primary.execute("SELECT pg_reload_conf()")
        until(lambda: primary.execute("SHOW transaction_read_only") == [("on",)])
        with pytest.raises(StoreUnavailable, match="read-only"):
            AdvisoryLocks(database, "1").hold()


async def test_pgbouncer_in_front_of_a_standby_serves_once_that_is_promoted(standby):
    with pgbouncer(standby) as url:
        configure(database_url=url)
        with pytest.raises(StoreUnavailable, match="read-only"):
            await Jobs().list()
        standby.promote()
        await reaches(await start(queued), "done")
        _engine.close()


async def test_a_process_that_is_slow_to_reach_the_new_primary_is_not_taken_for_dead(
    primary, standby, address
):
    configure(database_url=address.url)
    await Jobs().list()
    other = Database(locate(primary.url))
    locks = AdvisoryLocks(other, "1")
    locks.hold()
    Processes(other, locks, "1").beat({})
    await replicated(primary, standby)
    # For 4 s after its start, a server has nobody taken for dead.
    await eventually(lambda: standby.execute(IS_SETTLED)[0][0])
    primary.stop()
    standby.promote()
    address.server = standby
    await asyncio.sleep(2.5)
    assert standby.execute("SELECT id FROM longrun_processes") == [("1",)]
    await eventually(lambda: not standby.execute("SELECT id FROM longrun_processes"), 15)
    locks.release()
    other.close()


async def test_a_url_with_both_hosts_finds_the_primary(primary, standby):
    hosts = f"?host=127.0.0.1:{standby.port}&host=127.0.0.1:{primary.port}"
    configure(database_url=primary.url.replace(f"127.0.0.1:{primary.port}", "") + hosts)
    await reaches(await start(queued), "done")
