"""watch_agent: no line is missed or repeated."""

import asyncio
import gzip
import itertools
import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support.talk import Talk, emitted, runner_of, stored, texts
from watch_agent import logs
from watch_agent.agent import root_agent

from adk_longrun import Harness, JobError
from adk_longrun.testing import restart, virtual_time


class Log:
    """Its times are made up, since a file system's clock is too coarse for a test's speed."""

    def __init__(self, folder):
        self.path, self._clock = Path(folder, "app.log"), itertools.count(1)
        self.path.parent.mkdir(exist_ok=True)
        self.write("ERROR from before\n")

    def write(self, text, path=None):
        with (path or self.path).open("a") as file:
            file.write(text)
        os.utime(path or self.path, (0, next(self._clock)))

    def rotate(self, way):
        older = self.path.with_name(f"app.log.{next(self._clock)}")
        if way == "copy":
            shutil.copy(self.path, older)
            self.write("", older)
            self.path.write_text("")
        else:
            self.path.rename(older)
        if way == "compress":
            Path(f"{older}.gz").write_bytes(gzip.compress(older.read_bytes()))
            shutil.copystat(older, f"{older}.gz")
            older.unlink()
        self.write("")


ACTS = ["error", "error", "other", "half", "read", "read", "rename", "copy", "compress"]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(ACTS), max_size=20))
def test_each_line_is_read_once_however_the_file_is_rotated(acts):
    with TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("WATCH_DIR", folder)
        log, written, found = Log(folder), [], []
        at = logs.end_of("app.log")
        for number, act in enumerate([*acts, "read"]):
            if act in ("error", "half"):
                written.append(f"Error {number} é")
                log.write("Err" if act == "half" else f"{written[-1]}\r\n")
            if act in ("read", "half") and (news := logs.read("app.log", "ERROR", at)):
                found, at = found + [line for line, _ in news.matches], news.end
            if act in ("half", "other"):
                log.write(f"{written[-1][3:]}\n" if act == "half" else f"fine {number}\n")
            if act in ("rename", "copy", "compress"):
                log.rotate(act)
        assert found == written


@settings(max_examples=150)
@given(st.booleans(), st.lists(st.sampled_from(["old", "new", "read", "read one"]), max_size=12))
@example(False, ["new", "read", "old"])
@example(True, ["new", "read", "old"])
def test_a_writer_that_still_has_the_renamed_file_open_is_read_too(was_empty, acts):
    with TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("WATCH_DIR", folder)
        log, written, found = Log(folder), [], []
        if was_empty:
            os.truncate(log.path, 0)
            log.write("")
        at = logs.end_of("app.log")
        log.rotate("rename")
        [old] = Path(folder).glob("app.log.*")
        for number, act in enumerate([*acts, "read"]):
            if act in ("old", "new"):
                written.append(f"ERROR {number:02}")
                log.write(f"{written[-1]}\n", old if act == "old" else None)
            elif news := logs.read("app.log", "ERROR", at):
                for line, after in news.matches[: 1 if act == "read one" else None]:
                    found, at = [*found, line], after
        assert sorted(found) == written


def test_a_copy_that_gets_the_inode_of_a_deleted_empty_file_is_not_read_again():
    log = Log("logs")
    at = logs.end_of("app.log")
    log.rotate("copy")
    [copy] = Path("logs").glob("app.log.*")
    at.behind = at.model_copy(update={"offset": 0, "length": 0, "inode": copy.stat().st_ino})
    assert logs.read("app.log", "ERROR", at) is None


def test_only_the_configured_folder_is_read():
    log = Log("logs")
    Path("secret").write_text("ERROR secret\n")
    for link in ("link.log", "app.log.1"):
        Path("logs", link).symlink_to("../secret")
    for name in ("../secret", str(Path("secret").absolute()), "link.log"):
        with pytest.raises(JobError, match="outside"):
            logs.end_of(name)
    at = logs.end_of("app.log")
    log.path.write_text("")
    assert logs.read("app.log", "ERROR", at) is None


def found(at, text="ERROR"):
    news = logs.read("app.log", text, at)
    return [entry for entry, _ in news.matches] if news else []


@pytest.mark.parametrize("was_empty", [False, True])
@pytest.mark.parametrize("name", ["app.log.old", "app.1.log", "yesterday.txt", "old/app.log"])
def test_a_rotation_is_found_by_its_identity_whatever_its_name(name, was_empty):
    log = Log("logs")
    Path("logs/old").mkdir()
    if was_empty:
        os.truncate(log.path, 0)
        log.write("")
    at = logs.end_of("app.log")
    log.write("ERROR one\n")
    log.path.rename(Path("logs", name))
    log.write("ERROR in another log\n", Path("logs/app-access.log"))
    log.write("ERROR two\n")
    assert found(at) == ["ERROR one", "ERROR two"]
    assert found(logs.read("app.log", "ERROR", at).end) == []


def test_a_copy_is_found_by_its_content_and_the_hole_that_its_writer_leaves_is_skipped():
    log = Log("logs")
    at = logs.end_of("app.log")
    log.write("ERROR one\n")
    shutil.copy2(log.path, "logs/saved")
    log.path.write_bytes(bytes(logs.LONGEST_LINE_BYTES - 2))
    log.write("ERROR two\n")
    assert found(at) == ["ERROR one", "ERROR two"]


def test_the_excerpt_of_a_long_line_holds_the_match():
    log, at = Log("logs"), logs.end_of("app.log")
    log.write("x" * 5000 + "ERROR" + "y" * 5000 + "\n")
    assert found(at) == ["x" * 500 + "ERROR" + "y" * 495]


def test_colour_codes_are_dropped_and_do_not_hide_a_traceback():
    log, at = Log("logs"), logs.end_of("app.log")
    log.write("\x1b[1;31mERROR\x1b[0m full\n\x1b[35mTraceback (most recent call last):\x1b[0m\n")
    log.write("  frame\nOSError\n")
    assert found(at) == ["ERROR full\nTraceback (most recent call last):\n  frame\nOSError"]


PYTHON = """\
ERROR Request failed
Traceback (most recent call last):
  File "app.py", line 1, in <module>
    raise KeyError(1)
KeyError: 1

During handling of the above exception, another exception occurred:

Traceback (most recent call last):
  File "app.py", line 3, in <module>
ValueError: bad"""
JAVA = """\
ERROR Request failed
java.lang.IllegalStateException: bad
\tat app.Main.run(Main.java:1)
Caused by: java.io.IOException
\t... 3 more"""


@pytest.mark.parametrize("text", ["error", "bad"])
@pytest.mark.parametrize("entry", [PYTHON, JAVA])
def test_a_traceback_is_one_finding(entry, text):
    log, at = Log("logs"), logs.end_of("app.log")
    log.write(f"fine\n{entry}\nfine\n{entry}\n")
    assert found(at, text) == [entry, entry]


def test_a_traceback_that_is_still_being_written_is_waited_for():
    log, at = Log("logs"), logs.end_of("app.log")
    log.write(PYTHON.removesuffix("ValueError: bad"))
    os.utime(log.path)
    assert found(at) == []
    log.write("ValueError: bad\n")
    assert found(at) == [PYTHON]


def test_a_log_in_utf_16_is_refused():
    Log("logs").path.write_text("ERROR\n", encoding="utf-16")
    with pytest.raises(JobError, match="is in UTF-16"):
        logs.end_of("app.log")


def told(lines):
    return f"New from the watch of app.log for error:\n\n```text\n{lines}\n```"


@virtual_time
async def test_a_watch_that_is_asked_for_twice_tells_each_line_once_as_written():
    log, runner = Log("logs"), runner_of(root_agent)
    lines = ["ERROR one", r"[ERROR] in <module> of C:\app", "ERROR __three__"]
    async with Harness(runner) as harness:
        for line in lines:
            await chat_with(harness)
            log.write(f"{line}\n")
            await asyncio.sleep(10)
    said = [text for text in texts(await stored(runner)) if "New from" in text]
    assert said == list(map(told, lines))


@virtual_time
async def test_a_log_that_does_not_exist_gets_only_the_error():
    [_, error] = texts(await Talk(root_agent).say("watch app.log for error"))
    assert error.startswith("That did not work. There is no log app.log.")


async def chat_with(harness):
    chat = await harness.open(user_id="u", session_id="s")
    await chat.send("watch app.log for error")
    await asyncio.sleep(5)
    return chat


@virtual_time
async def test_a_watch_survives_a_crash_and_a_rotation_and_stops_when_told():
    log, runner = Log("logs"), runner_of(root_agent)
    async with Harness(runner) as harness:
        chat = await chat_with(harness)
        log.write("ERROR one\nfine\n")
        await asyncio.sleep(10)
        crash = asyncio.create_task(restart(down_seconds=20))
        await asyncio.sleep(5)
        log.write("ERROR two\n")
        log.rotate("rename")
        log.write("ERROR three\n")
        await crash
        await asyncio.sleep(10)
        assert "watch of app.log for error is cancelled" in (await chat.send("stop watching")).text
    assert [text for text in texts(await stored(runner)) if "New from" in text] == [
        told("ERROR one"),
        told("ERROR two\nERROR three"),
    ]


@virtual_time
async def test_a_flood_waits_in_the_file_until_somebody_reads_it():
    log, runner = Log("logs"), runner_of(root_agent)
    lines = [f"ERROR {number} {'x' * 900}" for number in range(150)]
    async with Harness(runner) as harness:
        await chat_with(harness)
    log.write("\n".join([*lines, ""]))
    await asyncio.sleep(20)
    async with Harness(runner) as harness:
        await harness.open(user_id="u", session_id="s")
        await asyncio.sleep(20)
    assert list(itertools.chain(*emitted(await stored(runner), "watch_log"))) == lines


@pytest.mark.parametrize(
    ("message", "said"),
    [
        ("Remind me in 2 minutes to go to lunch", "Reminder: go to lunch"),
        ("remind me every day at 9:05 Europe/Berlin to go to bed", "at 09:05:00 Europe/Berlin"),
        ("remind me every day at 9:05 to go to bed", "Which timezone?"),
        ("Remind me every 90 minutes", "is set"),
        ("remind me every 2 minutes to blink", "Reminder: blink"),
        ("watch ap.log for x", "There is no log ap.log. The folder has: app.log."),
        ("list", "There are no jobs."),
        ("stop reminders", "No such job is running"),
        ("don't stop watching", "Nothing is running"),
    ],
)
@virtual_time
async def test_a_command_is_obeyed_and_anything_else_is_not(message, said):
    Log("logs")
    async with Harness(runner := runner_of(root_agent)) as harness:
        await (await harness.open(user_id="u", session_id="s")).send(message)
        await asyncio.sleep(200)
    assert said in texts(await stored(runner))[-1]
