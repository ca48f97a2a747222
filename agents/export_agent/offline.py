"""What the agent does when there is no API key."""

import re
from pathlib import Path

from adk_longrun.offline import Exchange, Reply, Situation, call


def rules(now: Situation) -> Reply:
    if now.said:
        return _answer(now)
    return " ".join(_report(each) for each in now.news) or "Nothing new."


def _answer(now: Situation) -> Reply:
    said, running = now.said.lower(), now.open_jobs()
    if running and re.search(r"\b(cancel|stop)\b", said):
        return [call("cancel_job", job_id=job.response["job_id"]) for job in running]
    if running and re.search(r"\b(how|status|progress|done|yet)\b", said):
        return [call("check_job", job_id=job.response["job_id"]) for job in running]
    kinds = re.findall(r"\b(?:csv|jsonl|json)\b", said) or re.findall(
        r"\bexport\b.*\b(?:to|as) (\w+)", said
    )
    if kinds and not re.match(r"\W*(is|was|did|where|how|what)\b", said):
        named = re.search(r"\bthe (\S+) table\b|\btable (\S+?)[.,]?(?:\s|$)", now.said, re.I)
        table = {"table": named[1] or named[2]} if named else {}
        return [call("export_data", export_type=kind, **table) for kind in dict.fromkeys(kinds)]
    exports = [each for each in now.calls if each.name == "export_data"]
    return " ".join(map(_report, now.news or running or exports[-1:])) or (
        'I export your data as CSV, JSON or JSONL. Try "Export my data to CSV".'
    )


def _report(exchange: Exchange) -> str:
    response = exchange.response
    args = response.get("args", exchange.args)
    export = f"The {str(args.get('export_type', '')).strip().upper()} export"
    match response:
        case {"status": "done", "result": {"rows": rows, "path": path}}:
            nearby = path.removeprefix(f"{Path.cwd()}/")
            return f"{export} is done: {rows:,} rows in {nearby}"
        case {"status": "failed", "error": error}:
            return f"{export} failed. {error}"
        case {"error": error}:
            return str(error)
        case {"status": "in-progress", "progress": "0%"} if "check_in" not in response:
            return f"{export} has started."
        case {"status": "in-progress", "progress": progress}:
            return f"{export} is at {progress}."
    return f"{export} is {response.get('status', 'under way')}."
