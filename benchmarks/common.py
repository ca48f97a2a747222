"""What the benchmarks share. Each one runs in a process and a folder of its own."""

import asyncio
import os
import statistics
import time
from contextlib import contextmanager
from pathlib import Path

from google.genai import types

from adk_longrun.testing import MockGemini


def row(measure, result, target="", met=None):
    return {"measure": measure, "result": result, "target": target, "met": met}


def message(text):
    return types.UserContent(text)


async def drain(runner, session_id, content, **options):
    run = runner.run_async(user_id="u", session_id=session_id, new_message=content, **options)
    return [event async for event in run]


async def new_session(runner):
    return await runner.session_service.create_session(app_name=runner.app_name, user_id="u")


class Forgetful(MockGemini):
    """A mock that does not keep its requests, which would swamp what is being measured."""

    def __init__(self, decide):
        super().__init__(then=lambda request: self.requests.clear() or decide(request))


@contextmanager
def real_client(decide):
    """Gives a model name that reaches `decide` through google-genai and HTTP on loopback."""
    with Forgetful(decide).serve() as url:
        os.environ.update(GOOGLE_GEMINI_BASE_URL=url, GOOGLE_API_KEY="not-a-real-key")
        yield "gemini-3.8-flash"


def median_ms(seconds):
    return statistics.median(seconds) * 1000


def spread(seconds):
    p99 = statistics.quantiles(seconds, n=100, method="inclusive")[-1] * 1000
    return f"{median_ms(seconds):.1f} ms (p99 {p99:.1f})"


async def idle_share(seconds):
    """The part of a core that this process uses meanwhile."""
    cpu = time.process_time()
    await asyncio.sleep(seconds)
    return (time.process_time() - cpu) / seconds


def memory_mb(field="VmRSS"):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024
