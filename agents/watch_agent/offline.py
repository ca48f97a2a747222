"""What the user can type when there is no API key. With a key, none of this is used."""

from google.genai import types

from adk_longrun.offline import Commands, Exchange, call

SECONDS = {"second": 1, "minute": 60, "hour": 3600}


def in_seconds(count: str, unit: str) -> int:
    return int(count) * SECONDS[unit.lower().removesuffix("s")]


def remind_in(count: str, unit: str, note: str) -> types.Part:
    return call("set_timer", note=note, seconds=in_seconds(count, unit))


def remind_every(count: str, unit: str, note: str = "It is time.") -> types.Part:
    return call("set_timer", note=note, every_seconds=in_seconds(count, unit))


class Watches(Commands):
    def subject(self, job: Exchange) -> str:
        if job.name == "watch_log":
            return f"the watch of {job.args.get('file')} for {job.args.get('text')}"
        return super().subject(job)


DAILY = "set_timer cron='{minute} {hour} * * *'"
rules = Watches(
    {
        "watch {file=app.log} for {text...=ERROR}": "watch_log",
        "remind me in {count=10} {unit=seconds} to {note...=stretch}": remind_in,
        "list": "list_jobs",
        "stop watching": "cancel all=true tool=watch_log",
        "stop reminders": "cancel all=true tool=set_timer",
        "remind me every day at {hour=9}:{minute=00} {timezone=UTC} to {note...=run}": DAILY,
        "remind me every day at {hour=9}:{minute=00} to {note...=run}": DAILY,
        "remind me every {count=90} {unit=minutes} to {note...=stretch}": remind_every,
        "remind me every {count=90} {unit=minutes}": remind_every,
    }
)
