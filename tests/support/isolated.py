"""Jobs for a child process to import."""

import asyncio
import os
import re
import signal
import subprocess
import time
from pathlib import Path

from adk_longrun import Job, long_running


@long_running(isolation="process", restartable=True, prepare=lambda ctx: b"\xff")
async def staged(job: Job):
    first = await job.step("first", os.getpid)
    job.report(1, 2)
    job.log(f"{job.user_id} {job.context}")
    Path("stage.txt").write_text("made")
    job.attach("stage.txt")
    return first, os.getpid(), await job.ask("Go on?")


@long_running(isolation="process", restartable=True, check_ins=None)
async def telling(job: Job, again: bool = True):
    async def double(number, job):
        job.emit(number)
        return await job.step("double", lambda: number * 2)

    if again:
        job.emit("first round")
        job.start_over(again=False)
    return await job.map("numbers", double, [1, 2], concurrency=1)


@long_running(isolation="process")
async def renting(job: Job):
    def release():
        time.sleep(1)  # Longer than a cancelled child is usually given.
        Path("released").touch()

    try:
        job.report(1, 2)
        await asyncio.Future()
    finally:
        await job.step("release", release)


@long_running(isolation="process")
def stuck():
    child = subprocess.Popen(["sleep", "600"])
    daemon = subprocess.check_output("setsid sleep 600 >/dev/null & echo $!", shell=True, text=True)
    Path("pids.new").write_text(f"{os.getpid()} {child.pid} {daemon}")
    Path("pids.new").rename("pids")
    re.match("(a*)*b", "a" * 100)  # It holds the GIL.


@long_running(isolation="process")
def crash():
    os.kill(os.getpid(), signal.SIGSEGV)


def pids():
    return [int(each) for each in Path("pids").read_text().split()]


@long_running(isolation="process")
def brief() -> str:
    Path("returned").touch()
    return "whole"
