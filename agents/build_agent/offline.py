"""What the agent does when there is no API key."""

from typing import Any

from google.genai.types import Part

from adk_longrun import JobError
from adk_longrun.offline import (
    Exchange,
    JobRules,
    Message,
    Reader,
    Reply,
    Situation,
    ask,
    call,
    compose,
    conclude,
)

from . import config

VERBS = {"build": ("build", "rebuild", "compile", "run", "rerun", "re-run", "make")}
NOUNS = ("target", "targets", "builds", "project", "called", "named")


def _outcome(result: dict[str, Any]) -> str:
    if "declined" in result:
        return f"ended without its last step ({result['declined']}), because the answer was no."
    return f"passed all {result['steps']} steps."


BUILDS = JobRules(
    "start_build",
    subject=lambda args: f"the {args.get('target')} build",
    outcome=_outcome,
    restarted="went on after its last finished step",
)
JOB_STATUS = {"passed": "done", "running": "in-progress", "queued": "in-progress"}


def rules(now: Situation) -> Reply:
    for each in now.calls:
        _read_as_check_job(each)
    try:
        targets, problem = list(config.load()), None
    except JobError as error:
        targets, problem = [], str(error)
    message = Reader(now, VERBS, targets, NOUNS).latest()
    answer = _answer(now, message, targets, problem) if now.said else None
    reply = list(map(_with_own_check, compose(BUILDS.report(now), answer)))
    has_started = any(each.name == "start_build" for each in now.news) and not now.said
    wait = call("wait", seconds=300, reason="the build is running")
    steps = (
        message.ask_again,
        BUILDS.question(now),
        wait if has_started and now.open_jobs() else None,
    )
    return conclude(reply, *steps) or ("The build goes on." if now.open_jobs() else "Nothing new.")


def _with_own_check(part: Part) -> Part:
    """`JobRules` speaks of `check_job`, and this agent has a tool of its own for that."""
    if part.function_call and part.function_call.name == "check_job":
        return call("check_build_status", build_id=(part.function_call.args or {})["job_id"])
    return part


def _read_as_check_job(each: Exchange) -> None:
    if each.name == "check_build_status" and (status := each.response.get("status")):
        job = {"job_id": each.response["build_id"], "status": JOB_STATUS.get(status, status)}
        each.name, each.response = "check_job", {**each.response, **job, "state": status}


def _answer(now: Situation, message: Message, targets: list[str], problem: str | None) -> Reply:
    about_jobs = BUILDS.answer(now, message.clauses)
    called = about_jobs.function_call if isinstance(about_jobs, Part) else None
    wishes = [e for e in message.clauses if e.verb == "build" and e.mood in ("request", "unclear")]
    if about_jobs is not None and (not wishes or (called and called.name == "answer_job")):
        return about_jobs
    if problem:
        return compose(about_jobs, problem)

    known = f"The targets are: {', '.join(targets)}."
    bare = [each for each in message.clauses if each.mood == "remark" and not each.unknown]
    named = [name for each in wishes or bare for name in each.names if name in targets]
    if named and wishes and not message.doubt:
        return compose(about_jobs, [call("start_build", target=name) for name in named])
    if named:
        offer = f"Shall I build {' and '.join(dict.fromkeys(named))}?"
    elif wishes:
        offer = f"{known} Which target shall I build?"
    elif message.ask_again or BUILDS.question(now):
        return message.doubt
    else:
        commands = f'"Build {targets[0]}", "What is the status?", "Show the log" or "Cancel"'
        return f"{message.doubt} I run builds. {known} Say {commands}.".strip()
    return about_jobs or ask(f"{message.doubt} {offer}".strip())
