"""Jobs as their user may see them. All of a job's own text passes the after-tool callbacks."""

from typing import Any

from google.adk.runners import Runner
from google.adk.sessions import Session

from .. import _engine
from .._core import clock
from .._core.payload import payload_of
from .._core.queries import Filter
from .._core.record import Record
from .._delivery import graphs, long_results, trees
from .._delivery.new_run import NewRun
from .._delivery.screen import is_screened, screen
from .._delivery.transcript import Call, Transcript
from .._engine import descriptions

Summary = dict[str, Any]

_FINISHED_JOBS = 100
_LOG_CHARS = 8000
_NUMBERS = ("job_id", "status", "progress", "elapsed_seconds")


class Summaries:
    """Makes summaries and caches them, so that the callbacks run once for each change of a job."""

    def __init__(self, transport: NewRun) -> None:
        self._transport = transport
        self._cache = transport.backlog.cache
        self._records: dict[str, Record] | None = None
        self._made: dict[str, tuple[object, Summary]] = {}
        self._read: tuple[object, Transcript] | None = None

    async def all(self, session: Session) -> dict[str, Summary]:
        """By job id, oldest first. A job whose call is not in the session has no summary."""
        undelivered = {record.id: record for record in self._cache.records()}
        key = (len(session.events), [(id, len(job.calls)) for id, job in undelivered.items()])
        is_new = self._read is None or self._read[0] != key
        if self._read is None or is_new:
            self._read = (key, Transcript(session, undelivered.values()))
        transcript = self._read[1]
        records = (self._records or {}) | undelivered
        # A job can end and be delivered between two looks at the cache.
        ended = {id for id, job in records.items() if not job.final} - undelivered.keys()
        named = {call.job_id for call in transcript.calls.values()} | transcript.node_ends.keys()
        unseen = is_new and not named <= {None, *records}
        if self._records is None or ended or unseen:
            engine = await _engine.get()
            listed = await engine.list_jobs(Filter(scope=self._cache.scope), _FINISHED_JOBS)
            records = {record.id: record for record in listed} | undelivered
        self._records = records
        summaries = [
            await self._summary(session, transcript, record) for record in records.values()
        ]
        return {summary["job_id"]: summary for summary in summaries if summary}

    def as_of_now(self, summary: Summary) -> Summary:
        """A copy with the current `elapsed_seconds`."""
        record = (self._records or {}).get(summary["job_id"])
        if record and "elapsed_seconds" in summary:
            return summary | {"elapsed_seconds": record.elapsed(clock.now())}
        return dict(summary)

    async def one(self, session: Session, record: Record) -> Summary | None:
        return await self._summary(session, Transcript(session, self._cache.records()), record)

    async def _summary(
        self, session: Session, transcript: Transcript, record: Record
    ) -> Summary | None:
        call = _call_of(record, transcript)
        if call is None:
            return None
        stored = _stored_end(transcript, call, record)
        has_files = record.id in transcript.node_ends and record.outcome.files
        key = (
            record.state,
            record.final or record.version,
            record.activity.serial,
            stored,
            has_files,
        )
        made = self._made.get(record.id)
        if made is None or made[0] != key:
            # The stored result has been screened, and screening it again could give another answer.
            if stored:
                shown = {"log": made[1]["log"]} | stored if made and "log" in made[1] else stored
            else:
                shown = await self._screened(session, call, record)
            facts: Summary = {"job_id": record.id, "name": record.name, "status": record.status}
            facts |= {"state": record.state, "call_id": call.id, "args": call.args}
            if record.state == "done" and record.activity.has_steps:
                facts |= await _last_answer(transcript, call, record)
            if has_files:
                facts["files"] = [
                    {"name": name, "download": file.id} if file.is_large else {"artifact": name}
                    for name, file in record.outcome.files.items()
                    if file.is_stored
                ]
            question = record.question
            if question:
                facts |= {"question_id": question.id, "operator_only": question.operator_only}
            self._made[record.id] = made = (key, shown | facts)
        return made[1]

    async def _screened(self, session: Session, call: Call, record: Record) -> Summary:
        now = clock.now()
        extras = {"log": record.activity.log_tail(_LOG_CHARS), "eta_seconds": record.eta(now)}
        payload = payload_of(record, now) | {key: value for key, value in extras.items() if value}
        # The callbacks get a copy of the state, so that their writes are dropped.
        state = session.state | (record.outcome.state_delta if record.state == "done" else {})
        copy = session.model_copy(update={"state": state})
        payload = await long_results.whole(record, payload)
        screened = await screen(self._transport.context(call, copy), call, payload, record)
        return long_results.cut(screened.response, record, _LOG_CHARS)


def summary_from_memory(runner: Runner, transcript: Transcript, record: Record) -> Summary:
    """An open job's payload: live numbers, and the last text that the callbacks passed."""
    payload = payload_of(record, clock.now())
    call = _call_of(record, transcript)
    if call and not is_screened(trees.find(runner.agent, call.event.author), runner.plugin_manager):
        return payload
    passed = _screened_responses(transcript, call, record)
    text = {key: value for each in passed[-1:] for key, value in each.items() if key in payload}
    return {"message": ""} | text | {key: payload[key] for key in _NUMBERS if key in payload}


async def _last_answer(transcript: Transcript, call: Call, record: Record) -> Summary:
    """The answer to a body's last question, unless it is an operator's and may be private."""
    engine = await _engine.get()
    last = await descriptions.last_answer(engine.store, record)
    if not last:
        return {}
    offered = (each.get("choices") for each in _screened_responses(transcript, call, record))
    known = ["yes", "no", *(c for each in offered if isinstance(each, list) for c in each)]
    is_shown = last.answered_by in ("person", "model") or last.value in known
    return {"answer": last.value} if is_shown else {}


def _screened_responses(transcript: Transcript, call: Call | None, record: Record) -> list[Summary]:
    updates = transcript.of_job.get(record.id, ())
    return [*(call.returned if call else ()), *(each.response for each in updates)]


def _call_of(record: Record, transcript: Transcript) -> Call | None:
    return next(
        filter(None, map(transcript.calls.get, reversed(record.calls))), graphs.call_of(record)
    )


def _stored_end(transcript: Transcript, call: Call, record: Record) -> Summary | None:
    """The job's last response as the model got it: an update, or an inline first response."""
    updates = (
        each.response for each in transcript.of_job.get(record.id, [])[::-1] if each.mark.final
    )
    inline = (
        each for each in call.returned if record.final and each.get("status") == record.status
    )
    return next(updates, None) or next(inline, None)
