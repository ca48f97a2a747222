"""Two real processes on one store and one session database."""

import asyncio
import signal
from pathlib import Path

from support.replicas import Cluster
from support.serving import eventually, stream_of
from support.talk import finals, texts

from adk_longrun import Jobs, _engine

SESSIONS = "sqlite+aiosqlite:///sessions.db"


def results_read(cluster, label):
    return [note for note in cluster.evidence("model") if label in note["results"]]


async def test_replicas_take_turns_through_a_wait_a_freeze_and_a_crash(
    processes, postgres, monkeypatch, short_timing
):
    monkeypatch.setenv("LONGRUN_DATABASE_URL", postgres.url)
    async with Cluster(processes, postgres.url.replace("://", "+psycopg://")) as cluster:
        a, b = await cluster.ready(cluster.replica(), cluster.replica())

        # A message to one replica ends a wait on the other.
        session = await cluster.session()
        async with stream_of(cluster.client, f"{b.url}/sessions/{session}") as stream:
            await cluster.post(a, session, "wait")
            await stream.until("event", lambda event: "functionCall" in str(event))
            await cluster.post(b, session, "stop")
            await stream.until_said("heard stop")

        # A frozen holder loses the lease. When it wakes, its reply is dropped without an error.
        Path("hold").touch()
        await cluster.post(a, session, "work frozen 0.5")
        [first] = await eventually(lambda: results_read(cluster, "frozen"))
        frozen, other = (a, b) if first["pid"] == a.pid else (b, a)
        frozen.send_signal(signal.SIGSTOP)
        await eventually(lambda: len(results_read(cluster, "frozen")) == 2)
        frozen.send_signal(signal.SIGCONT)
        Path("hold").unlink()
        [handed] = await eventually(lambda: cluster.evidence("on_turn", "frozen"))
        assert handed["pid"] == other.pid

        # An accepted message outlives the replica that was answering it, and so does the next.
        Path("hold").touch()
        await cluster.post(a, session, "hold on")
        [first] = await eventually(lambda: cluster.evidence("model", "hold on"))
        killed = a if first["pid"] == a.pid else b
        await cluster.post(killed, session, "and then")
        killed.kill()
        Path("hold").unlink()

        async def said():
            return texts(await cluster.stored(session))

        async def has_answered():
            return "heard and then" in await said()

        await eventually(has_answered)
        assert await said() == [
            "heard stop",
            "heard ",
            "done ['frozen']",
            "heard hold on",
            "heard and then",
        ]
        assert texts(await cluster.stored(session), "user").count("hold on") == 1
        assert cluster.errors() == []


async def test_two_plain_runners_share_sessions_and_a_sigterm_is_not_a_crash(processes):
    async with Cluster(processes, SESSIONS, mode="plain") as cluster:
        a, b = await cluster.ready(cluster.replica(), cluster.replica())
        sessions, runs = [await cluster.session() for _ in range(3)], []
        for n, session in enumerate(sessions):
            # Each run is following the job before the next one begins.
            for replica, text in ((a, f"work job{n} -1"), (b, f"hello{n}")):
                runs.append(asyncio.create_task(cluster.run(replica, session, text)))

                async def has_replied(session=session, count=1 + (replica is b)):
                    return len(texts(await cluster.stored(session))) == count

                await eventually(has_replied)
        Path("release").touch()
        assert await asyncio.gather(*runs) == [200] * 6
        for n, session in enumerate(sessions):
            assert len(finals(await cluster.stored(session), "work")) == 1
            assert len(results_read(cluster, f"job{n}")) == 1

        # A message comes through one runner while the other's model is answering a result.
        Path("hold").touch()
        session = await cluster.session()
        runs = [asyncio.create_task(cluster.run(a, session, "work raced 0.5"))]
        await eventually(lambda: results_read(cluster, "raced"))
        runs.append(asyncio.create_task(cluster.run(b, session, "meanwhile")))

        async def has_arrived():
            return "meanwhile" in texts(await cluster.stored(session), "user")

        await eventually(has_arrived)
        Path("hold").unlink()
        assert await asyncio.gather(*runs) == [200, 200]
        events = await cluster.stored(session)
        assert (len(finals(events, "work")), "heard meanwhile" in texts(events)[-1]) == (1, True)
        assert cluster.errors() == []

        Path("release").unlink()
        await cluster.post(a, await cluster.session(), "work last -1")
        [job] = await eventually(lambda: Jobs().list(0, state="running"))
        await cluster.client.post(f"{a.url}/callbacks/the-secret-token")
        a.terminate()
        a.wait(60)
        engine = await _engine.get()
        await eventually(lambda: engine.get.blocking(job["job_id"]).run.attempts == 2)
        assert engine.get.blocking(job["job_id"]).run.crashes == 0
        assert ("/callbacks/***" in a.output, "the-secret-token" in a.output) == (True, False)
