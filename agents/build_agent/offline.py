"""What the agent does when there is no API key."""

import re
from typing import Any

from adk_longrun.offline import Reply, Situation, call


def rules(now: Situation) -> Reply:
    if now.said:
        return _answer(now)
    reports = [
        _report(each.response)
        for each in now.news
        if each.name != "wait" and each.response.get("status") != "in-progress"
    ]
    if now.open_jobs() and not any(each.name == "check_build_status" for each in now.news):
        return [*reports, call("wait", seconds=300, reason="the build is running")]
    return "\n".join(dict.fromkeys(reports)) or "No build is running."


def _answer(now: Situation) -> Reply:
    said = now.said.lower()
    builds = [
        each for each in now.calls if each.name == "start_build" and "job_id" in each.response
    ]
    if now.open_jobs() and re.search(r"\b(cancel|stop)\b", said):
        return [call("cancel_job", job_id=job.response["job_id"]) for job in now.open_jobs()]
    if builds and re.search(r"^\W*(is|did|how|what)\b|\bstatus\b", said):
        return call("check_build_status", build_id=builds[-1].response["job_id"])
    if named := re.search(r"\b(?:re)?build (?:the |my )?(?:target )?([\w-]+)", said):
        return call("start_build", target=named[1])
    news = "\n".join(_report(each.response) for each in now.news)
    return news or 'I run builds. Try "Build the app" or "Build the broken target".'


def _report(response: dict[str, Any]) -> str:
    match response:
        case {"status": "done", "result": {"target": target, "steps": steps}}:
            return f"The build of {target} passed all {steps} steps."
        case {"error": error, "details": {"log_tail": tail}}:
            return f"The build failed. {error} The log ends:\n{tail.rstrip()}"
        case {"status": "failed", "error": error}:
            return f"The build failed. {error}"
        case {"error": error}:
            return str(error)
    return f"The build's status is {response.get('status')}, at {response.get('progress')}."
