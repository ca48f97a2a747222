"""Reads the state of a session's `Workflow` from its events and from the jobs of its nodes."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from google.adk.agents import BaseAgent
from google.adk.events import Event
from google.genai import types

from .. import _adk
from .._core import clock, policy
from .._core.ids import digest
from .._core.record import Record
from .events import response_part
from .loop import Cause, UserMessage
from .reading import is_pause, responds_in
from .transcript import Call, Transcript


def call_id(invocation_id: str, node_path: str | None = None) -> str:
    """The call id of a node's job, made from its run and its path.

    With no path, this is the prefix that the ids of all that run's nodes share.
    """
    return f"node-{digest(invocation_id)[:12]}-{digest(node_path)[:12] if node_path else ''}"


def is_used_by(record: Record, invocation_id: str, transcript: Transcript) -> bool:
    """Whether this run has started or joined the job."""
    if record.graph.node:
        return any(call.startswith(call_id(invocation_id)) for call in record.calls)
    calls = filter(None, map(transcript.calls.get, record.calls))
    return any(call.event.invocation_id == invocation_id for call in calls)


def call_of(record: Record) -> Call | None:
    """A stand-in `Call` for a node's job, which has none in the session. Callbacks need one."""
    if not record.graph.node:
        return None
    return Call(
        record.calls[-1], record.name, record.graph.node.args, Event(author=record.name), -1
    )


def jobs_of_ended_runs(
    transcript: Transcript, records: Collection[Record], last_nodes: Collection[str] = ()
) -> set[str]:
    """The ids of the jobs whose graph runs have ended, going by the events.

    A run has ended if it waits for nothing and its last event is the graph's output. A resumed run
    may have had no plugin to record its end, so there a reply from one of the `last_nodes` counts
    too.
    """
    last = {
        event.invocation_id: event
        for event in transcript.events
        if event.error_code != _adk.ABORTED
        and ("/" in event.node_info.path or event.node_info.output_for)
    }
    resumed = {e.invocation_id for e in transcript.events if e.author == "user" and responds_in(e)}
    ended: set[str] = set()
    for run, event in last.items():
        is_output = any("/" not in path for path in event.node_info.output_for or ())
        node = event.node_info.path.partition("/")[2].rpartition("@")[0]
        is_reply = node in last_nodes and event.is_final_response() and not event.error_code
        if is_output or (is_reply and run in resumed):
            jobs = [job for job in records if is_used_by(job, run, transcript)]
            are_taken = all(j.id in transcript.node_ends if j.graph.node else j.final for j in jobs)
            if jobs and are_taken and not open_requests(transcript, run):
                ended.update(job.id for job in jobs)
    return ended


def jobs_of_possibly_ended_run(
    job: Record, transcript: Transcript, records: Collection[Record], near_the_end: Collection[str]
) -> list[Record]:
    """The jobs of the last run that used this job, if that run may have ended without a trace.

    That is so if the run was resumed after its last job, has reached one of the nodes
    `near_the_end`, and has since neither failed, stopped nor paused.
    """
    runs = dict.fromkeys(event.invocation_id for event in reversed(transcript.events))
    run = next((each for each in runs if is_used_by(job, each, transcript)), None)
    events = [event for event in transcript.events if event.invocation_id == run]
    resumed = [event.timestamp for event in events if event.author == "user" and responds_in(event)]
    if not (run and resumed) or open_requests(transcript, run):
        return []
    if any(event.error_code and event.timestamp >= resumed[-1] for event in events):
        return []
    jobs = [each for each in records if is_used_by(each, run, transcript)]
    taken_at = (transcript.node_ends.get(j.id) if j.graph.node else j.ended_at for j in jobs)
    if any(at is None or at > resumed[-1] for at in taken_at):
        return []
    reached = {_top_node(event) for event in events}
    return jobs if reached.intersection(near_the_end) else []


def _top_node(event: Event) -> str:
    """The name of the root graph's node that the event comes from."""
    return event.node_info.path.partition("/")[2].partition("@")[0]


def last_active_at(
    job: Record, transcript: Transcript, records: Collection[Record], now_in: str
) -> float:
    """When the runs that used this job were last active, leaving out the run `now_in`.

    That is the time of their last event or of their last job's end. It is infinite while one of
    their jobs is open.
    """
    last_events = {event.invocation_id: event.timestamp for event in transcript.events}
    times = [job.ended_at or math.inf]
    for run, at in last_events.items():
        if run != now_in and is_used_by(job, run, transcript):
            others = (each for each in records if is_used_by(each, run, transcript))
            times += [at, *(each.ended_at or math.inf for each in others)]
    return max(times)


def open_requests(transcript: Transcript, invocation_id: str) -> list[Call]:
    """The calls for which this run of a graph has paused."""
    calls = (
        call for call in transcript.calls.values() if call.event.invocation_id == invocation_id
    )
    return [call for call in calls if call.long_running and not (call.closed or call.job_id)]


@dataclass(frozen=True)
class Graph:
    """A graph's run under a harness that has jobs, and has neither ended nor failed."""

    invocation_id: str
    jobs: dict[str, Record]
    #: The calls for which the run has paused.
    requests: list[Call]
    transcript: Transcript
    #: Whether a node's last event is an error, which a retry or its caller may yet deal with.
    has_error: bool

    @staticmethod
    def of(root: object, transcript: Transcript, records: Iterable[Record]) -> "Graph | None":
        """The session's unfinished run, if it has one."""
        is_graph = not isinstance(root, BaseAgent)
        records = [
            j
            for j in records
            if j.graph.in_graph and (j.graph.node.is_pushed if j.graph.node else is_graph)
        ]
        of_nodes = [event for event in transcript.events if event.node_info.path] if records else []
        # A node that is still in its first job has stored no event, so the user's message is
        # searched too.
        runs = (event.invocation_id for event in reversed(transcript.events) if records)
        run = next((id for id in runs if any(is_used_by(j, id, transcript) for j in records)), None)
        if not run:
            return None
        jobs = {job.id: job for job in records if is_used_by(job, run, transcript)}
        last = {e.node_info.path: e for e in of_nodes if e.invocation_id == run}
        newest = {call: job.created_at for job in records for call in job.calls}
        has_error = any(
            event.error_code not in (None, _adk.ABORTED)
            and newest.get(call_id(run, path), 0) <= event.timestamp
            for path, event in last.items()
        )
        if has_error and not any(job.graph.graph_goes_on for job in jobs.values()):
            return None
        began_at = max(job.created_at for job in jobs.values())
        if any(e.invocation_id != run and e.timestamp > began_at for e in of_nodes[-1:]):
            return None  # A later run has taken its place.
        return Graph(run, jobs, open_requests(transcript, run), transcript, has_error)

    @property
    def pauses(self) -> list[Call]:
        """The requests that wait for a job, as opposed to a person."""
        return [call for call in self.requests if is_pause(call.id, call.name)]

    @property
    def resumes_at(self) -> float:
        """The time from which `next_step` has something to give."""
        if not self.requests:
            return -math.inf
        return min(map(self._news_at, self.pauses), default=math.inf)

    def next_step(self) -> Cause | None:
        """The event or message that resumes the run now, if it can be resumed."""
        if not self.requests:
            return Event(author="user", invocation_id=self.invocation_id)
        soon = clock.now() + policy.TIMER_SLACK
        answers = [response_part(call, {}) for call in self.pauses if soon >= self._news_at(call)]
        return UserMessage(types.UserContent(answers)) if answers else None

    def _news_at(self, pause: Call) -> float:
        """When the job behind this pause has a result, a new question or findings to show."""
        job_id, question_id, _ = pause.id.split(".")
        job = self.jobs.get(job_id)
        if not job or job.final or (job.question and job.question.id != question_id):
            return -math.inf
        return policy.findings_due_at(job, self.transcript.delivered(job.id))
