"""Stands in for a model when there is no key. It knows a few exact commands."""

import re
from typing import Any

from adk_longrun.offline import Exchange, Reply, Situation, call, compose

HELP = """\
I know these commands:
- `watch app.log for ERROR`
- `remind me in 10 seconds to stretch`, or in minutes or hours
- `remind me every day at 9:00 Europe/Berlin to check the backups`
- `list`
- `stop watching`, `stop reminders`, or `stop` and a job's id"""
UNITS = {"second": 1, "minute": 60, "hour": 3600}
STOPS = {"watching": "watch_log", "reminders": "set_timer"}


def rules(now: Situation) -> Reply:
    news = [words for each in now.news for words in tell(each)]
    return compose(news, answer(now) if now.said else None) or "Nothing new."


def answer(now: Situation) -> Reply:
    def command(pattern: str) -> re.Match[str] | None:
        return re.fullmatch(pattern, now.said.strip(), re.IGNORECASE)

    if found := command(r"watch +(\S+) +for +(.+)"):
        return call("watch_log", file=found[1], text=found[2])
    if found := command(r"remind me in (\d{1,9}) (second|minute|hour)s? to (.+)"):
        return call("set_timer", note=found[3], seconds=int(found[1]) * UNITS[found[2].lower()])
    if found := command(r"remind me every day at (\d?\d):(\d\d)(?: (\S+))?? to (.+)"):
        cron = f"{int(found[2])} {int(found[1])} * * *"
        return call("set_timer", note=found[4], cron=cron, timezone=found[3])
    if command(r"list\.?"):
        return call("list_jobs")
    if found := command(r"stop (job-[0-9a-f]{12})\.?"):
        return call("cancel_job", job_id=found[1])
    if found := command(r"stop (watching|reminders)\.?"):
        jobs = [each for each in now.open_jobs() if each.name == STOPS[found[1].lower()]]
        cancels = [call("cancel_job", job_id=each.response["job_id"]) for each in jobs]
        return cancels or "There is nothing of that kind to stop."
    return f"I did not understand that. {HELP}"


def tell(news: Exchange) -> list[str]:
    facts, said = news.response, []
    findings, status = facts.get("emitted", []), facts.get("status")
    if news.name == "watch_log" and findings:
        said.append(f"New in {news.args['file']}:\n\n" + _as_code("\n".join(findings)))
    elif news.name == "set_timer":
        said += [f"Reminder: {each['note']}" for each in findings]
    if "error" in facts:
        said.append(f"That did not work. {facts['error']}")
    elif news.name == "list_jobs":
        said.append("\n".join(map(_listed, facts["jobs"])) or "There are no jobs.")
    elif news.name == "cancel_job" and not facts["cancelled"]:
        said.append(facts["message"])
    elif news.name != "cancel_job" and status == "cancelled":
        said.append(f"I have stopped {_subject(news.args)}.")
    elif news.name == "set_timer" and (status == "in-progress" or not findings):
        said.append(facts.get("result") or facts["message"])
    elif news.name == "watch_log" and not findings:
        said.append(f"I have begun {_subject(news.args)}.")
    return said


def _subject(args: dict[str, Any]) -> str:
    if "note" in args:
        return f"the reminder to {args['note']}"
    return f"the watch of {args.get('file')} for {args.get('text')}"


def _listed(job: dict[str, Any]) -> str:
    firing = f", next at {job['next_firing']}" if "next_firing" in job else ""
    return f"- {job['job_id']}: {_subject(job['args'])}, {job['status']}{firing}"


def _as_code(text: str) -> str:
    """Indented, so that nothing in a log's line can end the block."""
    return "\n".join(f"    {line}" for line in text.splitlines())
