"""`RateLimit`, jitter and `Retry-After`."""

import asyncio
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import pytest
import sqlalchemy as sa
from support.jobs import durable, ended, reaches, start

from adk_longrun import Job, Jobs, RateLimit, _engine, configure, long_running
from adk_longrun._core import clock
from adk_longrun._core.limits import RateRequest
from adk_longrun._execution.pacing import Pacer, retry_pause
from adk_longrun.testing import restart, virtual_time


def busiest(times, seconds):
    return max(sum(at <= other < at + seconds for other in times) for at in times)


def too_many_requests(retry_after):
    response = httpx.Response(429, headers={"Retry-After": retry_after})
    return httpx.HTTPStatusError("429", request=None, response=response)


def requests(times, limit, count):
    async def call():
        times.append(clock.now())

    async def work(job: Job):
        for number in range(count):
            await job.step(f"call {number}", call, limit=limit)

    return durable(work)


@pytest.mark.parametrize("limit", [RateLimit("vendor", 5), RateLimit("vendor", 7, seconds=60)])
@virtual_time
async def test_no_window_has_too_many_steps_and_few_turns_go_unused(limit):
    times = []
    work = requests(times, limit, 20)
    for job_id in [await start(work) for _ in range(5)]:
        await reaches(job_id, "done", seconds=3600)
    assert (len(times), busiest(times, limit.seconds)) == (100, limit.count)
    assert (times[-1] - times[0]) * 0.9 < 100 / limit.count * limit.seconds


@virtual_time
async def test_the_limit_holds_through_crashes():
    times = []
    work = requests(times, RateLimit("vendor", 2, seconds=10), 6)
    ids = [await start(work) for _ in range(2)]
    for _ in range(4):
        await asyncio.sleep(7)
        await restart(orderly=False)
    for job_id in ids:
        await reaches(job_id, "done", seconds=600)
    assert (len(times), busiest(times, 10)) == (12, 2)


@virtual_time
async def test_checks_and_branches_share_the_limit_with_steps():
    times, limit = [], RateLimit("vendor", 3, seconds=10)

    async def call():
        times.append(clock.now())
        return len(times) > 12 or None

    async def one(item, job):
        await job.step("submit", call, limit=limit)
        await job.poll(call, every=1, limit=limit)

    @durable
    async def work(job: Job):
        await job.map("each", one, range(4))

    assert (await ended(work))["state"] == "done"
    assert busiest(times, 10) == 3


@virtual_time
async def test_a_job_that_waits_for_its_turn_is_parked_and_says_why():
    work = requests([], RateLimit("vendor", 1, seconds=3600), 2)
    job = await reaches(await start(work), "parked")
    assert job["message"] == "Waiting for the rate limit 'vendor': 1 in 3600 s."


@virtual_time
async def test_a_cancelled_job_gives_up_its_turn():
    times = []
    work = requests(times, RateLimit("vendor", 1, seconds=100), 1)
    await ended(work)
    await reaches(job_id := await start(work), "parked")
    await Jobs().cancel(job_id)
    await ended(work)
    assert times[1] - times[0] < 110


@virtual_time
async def test_a_step_that_was_held_up_after_its_turn_takes_another(monkeypatch):
    times, delays, ask = [], [9], Pacer.ask

    async def held_up(pacer):
        again_at = await ask(pacer)
        if delays and not again_at:
            await asyncio.sleep(delays.pop())
        return again_at

    monkeypatch.setattr(Pacer, "ask", held_up)
    work = requests(times, RateLimit("vendor", 1, seconds=10), 1)
    for job_id in [await start(work) for _ in range(2)]:
        await reaches(job_id, "done", seconds=600)
    assert (len(times), busiest(times, 10)) == (2, 1)


async def test_steps_that_ask_at_the_same_moment_get_one_turn(each_database):
    rates = (await _engine.get()).dispatcher.rates
    # Each statement is slow, so that all three would read the count before any had added to it.
    sa.event.listen(rates.database.engine, "after_cursor_execute", lambda *_: time.sleep(0.2))
    request = RateRequest(limit=RateLimit("vendor", 1, seconds=3600), operation="call", slack=1)
    turns = await asyncio.gather(*(rates.ask(job_id, request) for job_id in "abc"))
    assert sum(turn.is_granted for turn in turns) == 1


@virtual_time
async def test_a_booking_that_is_used_late_delays_the_next():
    times = []
    work = requests(times, RateLimit("vendor", 1, seconds=10), 1)
    ids = [await start(work) for _ in range(4)]
    await asyncio.sleep(1)
    await restart(orderly=True, down_seconds=14)  # The second job is due after about 10.
    for job_id in ids:
        await reaches(job_id, "done", seconds=600)
    assert (len(times), busiest(times, 10)) == (4, 1)


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("30", 30), ("a date", 30), ("86400", 3600), ("0", 1), ("-5", 1), ("soon", 1), ("nan", 1)],
)
@virtual_time
async def test_a_retry_obeys_retry_after_up_to_an_hour(header, seconds):
    times = []

    async def call():
        times.append(clock.now())
        if len(times) == 1:
            date = formatdate(clock.now() + 30, usegmt=True)
            raise too_many_requests(date if header == "a date" else header)

    @durable
    async def work(job: Job):
        await job.step("call", call, retries=3)

    await reaches(await start(work), "done", seconds=7200)
    assert times[1] - times[0] == pytest.approx(seconds, abs=1)


@virtual_time
async def test_retry_after_pauses_every_job_under_the_limit():
    times = []

    async def call():
        times.append(clock.now())
        if len(times) == 1:
            raise too_many_requests("30")

    @durable
    async def work(job: Job):
        await job.step("call", call, retries=1, limit=RateLimit("vendor", 100))

    await reaches(await start(work), "parked")
    await ended(work)
    assert times[1] - times[0] >= 30


def test_retries_in_real_time_do_not_come_together():
    pauses = [retry_pause(3) for _ in range(50)]
    assert len(set(pauses)) > 1
    assert all(3.2 <= pause <= 4.8 for pause in pauses)


@pytest.mark.parametrize(
    "arguments", [("", 5), (5, 1), ("a", 0), ("a", 1.5), ("a", 5, 0), ("a", 5, float("inf"))]
)
def test_a_bad_rate_is_refused_at_the_definition(arguments):
    with pytest.raises(ValueError, match="A RateLimit's"):
        RateLimit(*arguments)


# The first job is refused. Only then does either make its requests.
CLIENT = """
import asyncio, os, urllib.error, urllib.request
from contextlib import suppress
from pathlib import Path
from adk_longrun import Job, JobAgent, RateLimit, long_running

limit = RateLimit("vendor", 2, 1)

def request(url):
    urllib.request.urlopen(url).close()

async def meet(place, is_first):
    Path(f"{{place}}-{{is_first}}").touch()
    while not Path(f"{{place}}-{{not is_first}}").exists():
        await asyncio.sleep(0.01)

@long_running(restartable=True, name="client", isolation={isolation!r})
async def client(url: str, is_first: bool, job: Job):
    await job.step("both run", meet, "running", is_first)
    if is_first:
        with suppress(urllib.error.HTTPError):
            await job.step("refused", request, f"{{url}}/refuse", limit=limit)
    await job.step("both go on", meet, "refused", is_first)
    for number in range(3):
        await job.step(f"call {{number}}", request, url, limit=limit)

root_agent = JobAgent(name="client", model="gemini-3.8-flash", tools=[client])
"""


@pytest.fixture
def vendor():
    """It answers /refuse with a 429. Gives its URL, and the times of its requests."""
    times = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            times.append(time.time())
            self.send_response(429 if self.path == "/refuse" else 200)
            self.send_header("Retry-After", "2")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", times
        server.shutdown()


@pytest.mark.parametrize(
    ("each_database", "isolation"),
    [("postgresql", None), ("sqlite", "process")],
    indirect=["each_database"],
)
async def test_two_workers_share_a_limit_and_a_vendors_pause(
    each_database, isolation, processes, vendor
):
    url, times = vendor
    Path("client").mkdir()
    Path("client/agent.py").write_text(CLIENT.format(isolation=isolation))
    configure(enqueue_only=True)

    @long_running(restartable=True, name="client")
    async def client(url: str, is_first: bool, job: Job):
        raise AssertionError

    workers = [processes.start("adk-longrun", "worker", "client", "--max-jobs", "1") for _ in "ab"]
    for worker in workers:
        await asyncio.to_thread(worker.shows, "is ready")
    for job_id in [await start(client, url=url, is_first=each) for each in (True, False)]:
        await reaches(job_id, "done", seconds=120)
    # A busy machine can only delay a request, so this checks the soonest that each may come.
    refused_at, *later = sorted(times)
    assert len(later) == 6
    for number, at in enumerate(later):
        assert at - refused_at > 1.99 + number // 2
