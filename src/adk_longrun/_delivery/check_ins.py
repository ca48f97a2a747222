"""The part of a check-in that comes from the conversation."""

from typing import Any

from .._model.text import bounded
from .transcript import Call, Transcript


def context(transcript: Transcript, job_id: str, started: Call) -> dict[str, Any]:
    """What the model has tried since the job's last check-in, and what has come meanwhile."""
    own = transcript.of_job.get(job_id, ())
    checked = max([started.position, *(u.position for u in own if u.mark.reason == "check_in")])
    tried: list[dict[str, Any]] = []
    for call in transcript.calls.values():
        attempt = {"tool": call.name, "args": call.args}
        is_new = call.position > checked and attempt not in tried
        if is_new and call.name != "keep_waiting":
            tried.append(attempt)
    since = max([started.position, *(each.position for each in own)])
    arrived: dict[int, dict[str, Any]] = {}
    for other, updates in transcript.of_job.items():
        news = [u for u in updates if u.position > since and u.mark.reason != "check_in"]
        if news:
            facts = {k: v for k, v in news[-1].response.items() if k in ("status", "progress")}
            arrived[news[-1].position] = {"job_id": other, "tool": news[-1].call.name, **facts}
    meanwhile = [arrived[position] for position in sorted(arrived)]
    lists = {"tried": tried, "meanwhile": meanwhile}
    return {key: bounded(items[-20:], 4000)[0] for key, items in lists.items() if items}
