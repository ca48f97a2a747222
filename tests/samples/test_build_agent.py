import asyncio
import json
from pathlib import Path

import pytest
from build_agent import build, config
from build_agent.agent import root_agent
from support.builds import LINGERING, configure, lingering_pids
from support.jobs import watch
from support.processes import is_running, until
from support.talk import Talk, calls, finals, job_id, on_job, responses, texts

from adk_longrun import Job, JobError, Jobs
from adk_longrun.testing import MockGemini, call


def build_target(name):
    return asyncio.run(build.run(config.load()[name], Job("job-1")))


def run(script, monkeypatch):
    configure(monkeypatch, app=script)
    return build_target("app")


async def test_a_build_and_a_wait_are_three_model_calls():
    with MockGemini(call("start_build", target="app"), call("wait", seconds=300), "ok") as model:
        await Talk(root_agent.clone({"model": model})).say("Build the app")
    started, waited = model.responses()
    assert started["status"] == waited["ended"][0]["status"] == "done"
    assert waited["waited_seconds"] < 300


async def test_offline_a_failure_gives_the_step_the_code_and_the_log():
    talk = Talk(root_agent)
    events = await talk.say("Build the broken target")
    [failed] = finals(events, "start_build")
    assert (failed["details"]["exit_code"], failed["progress"]) == (1, "50%")
    assert "Step 2 of 2" in texts(events)[-1]
    assert "expected IIII, got IV" in texts(events)[-1]
    assert str(failed).count("expected IIII, got IV") == 1
    assert ("has started" in texts(events)[1], calls(events, "wait")) == (True, [])
    assert failed["files"][0]["artifact"].endswith(".log")
    assert (
        responses(await talk.say("What is the status?"), "check_build_status")[0]["status"]
        == "failed"
    )
    assert "The choices are: app, broken" in texts(await talk.say("Build the moon"))[-1]


async def test_offline_a_question_is_about_the_build_it_names_and_not_the_latest(monkeypatch):
    configure(monkeypatch, broken="raise SystemExit(1)", app="pass")
    talk = Talk(root_agent)
    await talk.say("Build the broken target")
    await talk.say("Build the app")
    for target, status in [("broken", "failed"), ("app", "passed")]:
        events = await talk.say(f"Did the {target} build pass?")
        assert [each["status"] for each in responses(events, "check_build_status")] == [status]
        assert f"{target} build {status}" in texts(events)[-1]
    said = texts(await talk.say("status"))[-1]
    assert ("broken build failed" in said, "app build passed" in said) == (True, True)
    assert len(await Jobs().list()) == 2


async def test_the_log_has_what_a_python_step_printed_before_it_hung(monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    script = "import time; print('A'.lower() * 3); print('B'.lower() * 3, end=''); open('up', 'w')"
    configure(monkeypatch, app=f"{script}; time.sleep(150)")
    talk = Talk(root_agent)
    await talk.say_then_stop("Build the app", at="The app build has started.")
    [job] = await Jobs().list()
    await watch(job["job_id"], lambda job: "aaa" in job.get("log", "") and Path("up").exists())
    await Jobs().cancel(job["job_id"])
    assert "aaa\nbbb\n```" in "".join(texts(await talk.say("Thanks")))


async def test_two_run_and_the_third_queues_and_a_cancel_leaves_no_process(monkeypatch):
    configure(monkeypatch, a=LINGERING, b=LINGERING, c=LINGERING)

    async def check_all(request):
        await asyncio.to_thread(until, lambda: len(lingering_pids()) == 4)
        return [call("check_build_status", build_id=job_id(request, n)) for n in range(3)]

    starts = [call("start_build", target=name) for name in "abc"]
    cancels = [on_job("cancel_job", n) for n in (2, 1, 0)]
    with MockGemini(*starts, check_all, *cancels, "ok") as model:
        events = await Talk(root_agent.clone({"model": model})).say("go")
    states = [each["status"] for each in responses(events, "check_build_status")]
    assert states == ["running", "running", "queued"]
    assert [job["status"] for job in await Jobs().list()] == ["cancelled"] * 3
    until(lambda: not any(map(is_running, lingering_pids())))


async def test_huge_binary_output_goes_to_disk_and_only_a_tail_to_the_model(monkeypatch):
    script = (
        r"import sys; sys.stdout.buffer.write(b'\xff\x00\x1b[31m' * 2**20 + b'end'); sys.exit(7)"
    )
    configure(monkeypatch, app=script)
    [failed] = finals(await Talk(root_agent).say("Build the app"), "start_build")
    assert "exit code 7" in failed["error"]
    tail = failed["log"].rstrip()
    assert tail.endswith("end")
    assert (len(tail) < 3100, "\x1b" in tail, "\0" in tail) == (True, False, False)
    assert Path(f".adk/builds/{failed['job_id']}.log").stat().st_size > 7 << 20


def test_credentials_are_withheld_and_arguments_meet_no_shell(monkeypatch):
    withheld = [
        "GOOGLE_API_KEY",
        "GEMINI_API_KEY",
        "GOOGLE_APPLICATION_CREDENTIALS",
        "GROQ_API_KEY",
    ]
    for name in [*withheld, "KEPT"]:
        monkeypatch.setenv(name, "x")
    script = "import json, os; print(json.dumps([*os.environ, '$(touch x)']))"
    seen = json.loads(Path(run(script, monkeypatch)["log"]).read_text().splitlines()[-1])
    assert {"KEPT", "$(touch x)"} <= set(seen)
    assert not {*withheld, "LONGRUN_DATABASE_URL"} & set(seen)


SAVED = "[targets.'My App']\r\ncwd = 'my café'  \r\nsteps = [['python', '-V']]\r\n"


@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")],
)
def test_a_config_works_as_people_save_it(monkeypatch, mark, encoding):
    Path("my café").mkdir()
    odd_comment = "# " + "¤§┼¶" * 40
    Path("my builds.toml").write_bytes((mark + SAVED + odd_comment).encode(encoding))
    monkeypatch.setenv("BUILD_CONFIG", " my builds.toml ")
    assert build_target(config.known_target(" my app"))["steps"] == 1


@pytest.mark.parametrize(
    "saved",
    [SAVED.encode("latin-1"), SAVED.encode("utf-32"), SAVED.replace("é", "e").encode("utf-16-le")],
    ids=["latin-1", "utf-32", "utf-16 with no mark"],
)
def test_a_config_in_another_encoding_is_refused_with_the_cure(monkeypatch, saved):
    Path("b.toml").write_bytes(saved)
    monkeypatch.setenv("BUILD_CONFIG", "b.toml")
    with pytest.raises(JobError, match=r"b\.toml: it is neither UTF-8 nor .* Save it as UTF-8\."):
        config.load()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("[targets.app", "Expected"),
        ("[targets.app]\ncwd =\xa0'.'", r"line 2.*cwd =\\xa0"),
        ('[targets.app]\nsteps = [["python"]]\nconfirm = true', "must be a question"),
        ("", r"no \[targets.NAME\]"),
        ('[targets.app]\nsteps = ["make all"]', "needs a list of commands"),
        ("[targets.app]\nsteps = []", "needs a list of commands"),
        ('[targets.app]\nsteps = [["python"]]\ncdw = "."', "unknown key 'cdw'"),
        ('[targets.app]\nsteps = [["python"]]\ncwd = "absent"', "absent is not a folder"),
        ('[targets.app]\nsteps = [["no-such-program"]]', "cannot run 'no-such-program'"),
    ],
)
def test_a_bad_config_names_the_file_and_the_cause(monkeypatch, text, cause):
    if text is not None:
        Path("b.toml").write_text(text)
    monkeypatch.setenv("BUILD_CONFIG", "b.toml")
    with pytest.raises(JobError, match=rf"b\.toml.*{cause}"):
        build_target("app")
