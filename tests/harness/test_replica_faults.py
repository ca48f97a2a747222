"""Two replicas and two workers on PostgreSQL, killed at random. `make faults` runs it in full."""

import asyncio
import math
import os
import random
import time
from collections import Counter
from contextlib import suppress
from itertools import pairwise

import httpx
from support.faults import ENQUEUE_ONLY
from support.replicas import Cluster
from support.serving import eventually
from support.talk import finals, texts

SESSIONS = int(os.environ.get("FAULT_SESSIONS", 12))
KILLS = int(os.environ.get("FAULT_KILLS", 1))


async def test_each_result_is_stored_once_and_handed_over_at_least_once(
    processes, postgres, monkeypatch, short_timing
):
    monkeypatch.setenv("LONGRUN_DATABASE_URL", postgres.url)
    chance = random.Random(14)
    async with Cluster(processes, postgres.url.replace("://", "+psycopg://")) as cluster:
        replicas = [cluster.replica(**ENQUEUE_ONLY) for _ in range(2)]
        workers = [cluster.worker() for _ in range(2)]
        await cluster.ready(*replicas)
        sessions, killed_at, began = (
            [await cluster.session() for _ in range(SESSIONS)],
            {},
            time.time(),
        )

        async def post(session, text):
            while True:
                with suppress(httpx.TransportError):
                    return await cluster.post(
                        chance.choice(replicas), session, text, text.split()[0]
                    )
                await asyncio.sleep(0.1)

        async def talk(n):
            await asyncio.sleep(chance.uniform(0, 1))
            await post(sessions[n], f"work job{n}. {chance.uniform(0.1, 1.5):.1f}")
            await asyncio.sleep(chance.uniform(0, 2))
            await post(sessions[n], f"chat {n}.")

        talks = []
        for kill in range(KILLS):  # Each kill falls while its share of the sessions is at work.
            talks += [asyncio.create_task(talk(n)) for n in range(kill, SESSIONS, KILLS)]
            await asyncio.sleep(chance.uniform(1, 2.5))
            group, n = workers if kill % 3 == 2 else replicas, chance.randrange(2)
            group[n].kill()
            killed_at[group[n].pid] = time.time()
            group[n].wait()
            if group is workers:
                workers[n] = cluster.worker()
            elif kill < KILLS - 1:
                replicas[n] = cluster.replica(replicas[n].port, **ENQUEUE_ONLY)
                await cluster.ready(replicas[n])
        await asyncio.gather(*talks)

        def handed():
            return [note for note in cluster.evidence("on_turn") if note["results"]]

        await eventually(
            lambda: len({note["session"] for note in handed()}) == SESSIONS, 150 + 2 * SESSIONS
        )
        for n, session in enumerate(sessions):

            async def has_answered(n=n, session=session):
                return f"heard chat {n}." in " ".join(texts(await cluster.stored(session)))

            await eventually(has_answered)
            events = await cluster.stored(session)
            assert [each["result"] for each in finals(events, "work")] == [f"job{n}."]
            assert texts(events, "user").count(f"chat {n}.") == 1
            assert " ".join(texts(events)).count(f"done ['job{n}.']") == 1

        # A model call is a repeat if an earlier one had the same session and the same news.
        calls = {}
        for note in cluster.evidence("model"):
            calls.setdefault((note["first"], note["length"]), []).append(note)
        cut = [pair for notes in calls.values() for pair in pairwise(notes)]
        assert [a for a, b in cut if not killed_at.get(a["pid"], math.inf) < b["at"]] == []
        assert cluster.errors() == []
        ids = Counter(note["id"] for note in handed())
        print(
            f"\n{SESSIONS} sessions and {KILLS} kills in {time.time() - began:.0f} s: "
            f"{len(calls)} model turns, {len(cut)} repeated after a kill; "
            f"{len(ids)} turns handed over, {ids.total() - len(ids)} of them again."
        )
