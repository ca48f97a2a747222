"""build_agent's live log, its stored steps, and the question before a last step."""

from pathlib import Path

import pytest
from build_agent.agent import root_agent
from support.builds import configure_release, steps_run
from support.jobs import watch
from support.processes import until
from support.talk import Talk, finals, is_reply, texts

from adk_longrun import Jobs

QUESTION = "The release build asks: Publish it?\n\nSay yes or no."
ALL = ["compile", "test", "publish"]


@pytest.fixture(autouse=True)
def release(monkeypatch):
    configure_release(monkeypatch)


@pytest.fixture
def adk_run(processes):
    command = ["adk", "run", processes.agents() / "build_agent", "--session_id", "s"]
    return lambda message: processes.start(*command, message)


async def reply(talk, message):
    """What the agent says up to its first reply with no call. Then the user presses Stop."""
    events = await talk.say_until(
        message, lambda event: is_reply(event) or "has started" in "".join(texts([event]))
    )
    return "\n".join(texts(events))


@pytest.mark.parametrize(
    ("answer", "ran", "ending"),
    [
        ("Yes, package it", ALL, "passed all 3 steps"),
        ("No", ALL[:2], "ended without its last step"),
        ("Cancel the build", ALL[:2], "is cancelled"),
    ],
)
async def test_the_last_step_runs_only_after_a_plain_yes(answer, ran, ending):
    talk = Talk(root_agent)
    for message in ("Build the release", "Not yet", "Is it done?"):
        said = texts(await talk.say(message))
        assert (said[-1].endswith(QUESTION), "".join(said).count("Publish it?")) == (True, 1)
        assert steps_run() == ALL[:2]
    assert "".join(texts(await talk.say(answer))).count(ending) == 1
    assert steps_run() == ran


@pytest.mark.parametrize("has_asked", [False, True])
async def test_a_build_that_was_asked_for_twice_takes_its_answer(has_asked):
    talk = Talk(root_agent)
    if has_asked:
        await talk.say("Build the release")
    else:
        Path("hold-test").touch()
        await reply(talk, "Build the release")
    async for event in talk.stream("Build the release"):
        if texts([event]):
            Path("hold-test").unlink(missing_ok=True)
    assert texts([event])[-1].endswith(QUESTION)
    assert "".join(texts(await talk.say("no"))).count("ended without its last step") == 1


async def test_a_yes_that_comes_after_an_operators_no_changes_nothing():
    talk = Talk(root_agent)
    await talk.say("Build the release")
    await Jobs().resolve((await Jobs().list())[0]["job_id"], "no")
    said = "".join(texts(await talk.say("yes")))
    assert "because the answer was no" in said
    assert (QUESTION in said, "not a command" in said, steps_run()) == (False, False, ALL[:2])


async def test_an_edit_of_the_config_does_not_get_round_the_question():
    talk = Talk(root_agent)
    await talk.say("Build the release")
    config = Path("builds.toml")
    config.write_text(config.read_text().replace("confirm", "# confirm"))
    [done] = finals(await talk.say("no"), "start_build")
    assert (done["result"]["declined"], steps_run()) == ("python -S step.py publish", ALL[:2])


async def test_the_log_shows_while_it_runs_and_after_an_operators_cancel():
    Path("hold-test").touch()
    talk = Talk(root_agent)
    await reply(talk, "Build the release")
    [job] = await Jobs().list()
    await watch(job["job_id"], lambda job: "output of test" in job.get("log", ""))
    log = "```text\n$ python -S step.py compile\noutput of compile\n"
    log += "$ python -S step.py test\noutput of test\n```"
    assert log in await reply(talk, "Show me the build log")
    assert log in await reply(talk, "Show the log")
    await Jobs().cancel(job["job_id"])
    said = await reply(talk, "Is it done?")
    assert ("An operator cancelled it" in said, log in said) == (True, True)


def test_kills_in_a_step_and_at_the_question_run_no_finished_step_again(adk_run):
    Path("hold-test").touch()
    first = adk_run("Build the release")
    until(lambda: "test" in steps_run())
    first.kill()
    Path("hold-test").unlink()
    second = adk_run("Is it done?")
    second.shows(QUESTION).kill()
    assert second.output.count("was resumed") == 1
    assert "passed all 3 steps" in adk_run("yes").finish()
    assert steps_run() == ["compile", "test", "test", "publish"]


def test_an_approved_step_that_a_kill_cuts_off_is_not_run_again(adk_run):
    Path("hold-publish").touch()
    assert QUESTION in adk_run("Build the release").finish()
    approving = adk_run("yes")
    until(lambda: "publish" in steps_run())
    approving.kill()
    assert "not safe to repeat" in adk_run("Is it done?").finish()
    assert steps_run() == ALL
