"""What the agent does when there is no API key."""

from typing import Any

from google.genai.types import Part

from adk_longrun import JobError
from adk_longrun.offline import (
    Clause,
    Exchange,
    JobRules,
    Reply,
    Situation,
    ask,
    call,
    compose,
    understand,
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
    reply = compose(BUILDS.report(now), _answer(now) if now.said else None)
    reply = list(map(_with_own_check, reply))
    if any(part.function_call for part in reply):
        return reply
    if question := BUILDS.question(now):
        return [*reply, question]
    has_started = any(each.name == "start_build" for each in now.news) and not now.said
    if has_started and now.open_jobs():
        return [*reply, call("wait", seconds=300, reason="the build is running")]
    return reply or ("The build goes on." if now.open_jobs() else "No build is running.")


def _with_own_check(part: Part) -> Part:
    """`JobRules` speaks of `check_job`, and this agent has a tool of its own for that."""
    if part.function_call and part.function_call.name == "check_job":
        return call("check_build_status", build_id=(part.function_call.args or {})["job_id"])
    return part


def _read_as_check_job(each: Exchange) -> None:
    if each.name == "check_build_status" and (status := each.response.get("status")):
        job = {"job_id": each.response["build_id"], "status": JOB_STATUS.get(status, status)}
        each.name, each.response = "check_job", {**each.response, **job, "state": status}


def _answer(now: Situation) -> Reply:
    try:
        targets, problem = list(config.load()), None
    except JobError as error:
        targets, problem = [], str(error)
    clauses = understand(now, VERBS, targets, NOUNS)
    about_jobs = BUILDS.answer(now, clauses)
    called = about_jobs.function_call if isinstance(about_jobs, Part) else None
    is_an_answer = called is not None and called.name == "answer_job"
    if about_jobs is not None and (is_an_answer or not any(map(_is_wish, clauses))):
        return about_jobs
    return compose(about_jobs, problem or _start(clauses, targets))


def _is_wish(clause: Clause) -> bool:
    return clause.verb == "build" and clause.mood in ("request", "unclear")


def _start(clauses: list[Clause], targets: list[str]) -> Reply:
    known = f"The targets are: {', '.join(targets)}."
    wishes = list(filter(_is_wish, clauses))
    named = [name for each in wishes or clauses for name in each.names if name in targets]
    if named and wishes and all(each.mood == "request" for each in wishes):
        return [call("start_build", target=name) for name in named]
    if named and (wishes or not any(each.mood == "question" or each.unknown for each in clauses)):
        return ask(f"Shall I build {' and '.join(dict.fromkeys(named))}?")
    if wishes:
        return ask(f"{known} Which target shall I build?")
    return f'I run builds. {known} Try "Build {targets[0]}".'
