"""What the agent does when there is no API key."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from adk_longrun.offline import (
    Clause,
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

from .formats import NAMES as FORMATS

VERBS = {"export": ("export", "exporting", "re-export", "dump", "save", "download", "convert")}
NOUNS = "data database table tables view rows file files format formats exports exported copy named"
HELP = 'I export tables. Say "Export {} to CSV", JSON, JSONL or Excel; "Is it done?"; or "Cancel".'
MAX_LISTED = 30
SPELLINGS = {**{name: name for name in FORMATS}, "json lines": "jsonl"}
#: Without one of these, as in "Send me the CSV", a request may be for a file that exists.
AFRESH = {"export", "re-export", "dump", "again", "another", "new", "fresh"}


def _label(kind: Any) -> str:
    return str(kind).strip().upper().replace("EXCEL", "Excel")


def _subject(args: dict[str, Any]) -> str:
    table = f" of {args['table']}" if args.get("table") else ""
    return f"the {_label(args.get('export_type'))} export{table}"


def _outcome(result: dict[str, Any]) -> str:
    nearby = Path(result["path"]).as_posix().removeprefix(f"{Path.cwd().as_posix()}/")
    rows = f"{result['rows']:,} row{'' if result['rows'] == 1 else 's'}"
    return f"is done: {rows} in {nearby}\n\n{result.get('note', '')}".strip()


EXPORTS = JobRules("export_data", _subject, _outcome)


def rules(now: Situation) -> Reply:
    listings = [each for each in now.calls if each.name == "list_tables"]
    found = [each.response for each in listings if "tables" in each.response]
    tables, default = (found[-1]["tables"], found[-1]["default"]) if found else ([], None)
    message = Reader(now, VERBS, [*SPELLINGS, *tables], NOUNS.split()).latest()
    answer: Reply | None = None
    if now.said and (message.doubt or _wishes(message)):
        answer = call("list_tables")  # Any word may be a table's name, and the tables may change.
    elif now.said or any(each in now.news for each in listings):
        answer = _answer(now, message, tables, default)
    return conclude(compose(EXPORTS.report(now), answer), message.ask_again) or "Nothing new."


def _wishes(message: Message) -> list[Clause]:
    wanted = [each for each in message.clauses if each.mood in ("request", "unclear")]
    return [each for each in wanted if each.verb == "export" or (each.names and not each.verb)]


def _answer(now: Situation, message: Message, tables: list[str], default: str | None) -> Reply:
    clauses = message.clauses
    if len(tables) == 1:  # The only table is in no export's arguments, and tells none apart.
        clauses = [replace(e, names=[n for n in e.names if n not in tables]) for e in clauses]
    about_jobs = EXPORTS.answer(now, clauses)
    if about_jobs is not None and (message.doubt or not _wishes(message)):
        return about_jobs
    if any("error" in each.response for each in now.news if each.name == "list_tables"):
        return about_jobs or []
    wanted = _wishes(message) or list(filter(_hints_at_export, message.clauses))
    if wanted and tables:
        return compose(about_jobs, _export(now, message, wanted, tables, default))
    if any(each.mood == "question" and "tables" in each.words for each in clauses):
        return _listed(tables)
    if message.ask_again:
        return message.doubt
    example = HELP.format(default or next(iter(tables), "my data"))
    return f"{message.doubt} {example} {_listed(tables) if tables else ''}".strip()


def _export(
    now: Situation, message: Message, wanted: list[Clause], tables: list[str], default: str | None
) -> Reply:
    if earlier := _made_already(now, wanted):
        return [call("check_job", job_id=job.response["job_id"]) for job in earlier]

    # Two tables with no "and" between them, as in "orders from customers", may mean a join.
    clear = all(each.mood == "request" and len(_tables(each, tables)) < 2 for each in wanted)
    named = [name for each in wanted for name in _tables(each, tables)]
    if not named and any(each.every and "tables" in each.words for each in wanted):
        named, clear = tables, clear and len(tables) <= MAX_LISTED
    kinds = list(dict.fromkeys(kind for each in wanted for kind in _formats(each)))
    unknown = " ".join(word for each in wanted for word in each.unknown)
    if kinds and not named and f"the {unknown} table" in " ".join(wanted[0].words):
        # The tool finds a table in any schema, or says that there is none.
        return [call("export_data", export_type=kind, table=unknown) for kind in kinds]

    def asking(question: str) -> Reply:
        return ask(
            " ".join(filter(None, [message.doubt, "" if named else _listed(tables), question]))
        )

    if not named and (not default or (unknown and len(tables) > 1)):
        as_kinds = f" as {' and '.join(map(_label, kinds))}" if kinds else ""
        return asking(f"Which table shall I export{as_kinds}?")
    if not kinds:
        which = " and ".join(dict.fromkeys(named or [str(default)]))
        return asking(f"In which format shall I export {which}? Say CSV, JSON, JSONL or Excel.")

    # A clause that names only a table or only a format takes the other from its neighbours.
    exports = dict.fromkeys(
        (table, kind)
        for each in wanted
        for table in _tables(each, tables) or named or [str(default)]
        for kind in _formats(each) or kinds
        if each.names
    )
    if not clear:
        offer = " and ".join(f"{table} as {_label(kind)}" for table, kind in exports)
        return asking(f"Shall I export {offer}?")
    return [
        call("export_data", export_type=kind, **({"table": table} if len(tables) > 1 else {}))
        for table, kind in exports
    ]


def _listed(tables: list[str]) -> str:
    more = f" and {len(tables) - MAX_LISTED:,} more" if len(tables) > MAX_LISTED else ""
    return f"The tables are: {', '.join(tables[:MAX_LISTED]) or 'none'}{more}."


def _made_already(now: Situation, wanted: list[Clause]) -> list[Exchange]:
    """The newest export that fits each wish, if every wish is for one."""
    found = []
    for each in wanted:
        names = {*_formats(each), *(name for name in each.names if name not in SPELLINGS)}
        fitting = [
            job
            for job in EXPORTS.jobs(now)
            if names <= {*job.args.values(), job.response.get("result", {}).get("table")}
            and job.response["status"] not in ("failed", "cancelled")
        ]
        if not fitting or each.unknown or each.every or AFRESH & set(each.words):
            return []
        found.append(fitting[-1])
    return found


def _hints_at_export(clause: Clause) -> bool:
    """A bare name, or "Can I export orders?", earns an offer."""
    is_bare = clause.mood == "remark" and not clause.unknown
    return bool(clause.names) and (is_bare or (clause.mood, clause.verb) == ("question", "export"))


def _tables(clause: Clause, tables: list[str]) -> list[str]:
    """In "Export the json table to CSV", json is a table. Without "table" it is a format."""
    words = " ".join(clause.words)
    named = [name for name in clause.names if name in tables]
    return [name for name in named if name not in SPELLINGS or f"{name} table" in words]


def _formats(clause: Clause) -> list[str]:
    """The words "a CSV for Excel" ask for one file."""
    words = " ".join(clause.words)
    named = [name for name in clause.names if name in SPELLINGS]
    kinds = [SPELLINGS[n] for n in named if words.count(n) > words.count(f"{n} table")]
    return [kind for kind in kinds if kind != "csv" or "excel" not in kinds]
