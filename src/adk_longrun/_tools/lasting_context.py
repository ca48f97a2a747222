"""A `ToolContext` for a `background` call, which still works after the call's turn has ended.

The `background` calls of one reply share a state. It is the session's own until ADK has a response
for each call of the reply. Those that are still running then keep a copy.
"""

import asyncio
import copy
import threading
from collections.abc import Iterator, KeysView, MutableMapping
from typing import Any

from google.adk.tools import ToolContext

from .. import _adk
from .._core.ids import digest
from .._core.record import Late
from .._core.values import to_bytes
from .._delivery.batch import Batch, Member, merge_actions
from .._delivery.outcomes import plain
from .._delivery.session_lock import SessionLock
from .._delivery.transcript import scope_of
from .._engine.job_cache import JobCache

_MAX_STATE_BYTES = 1 << 20
_ABSENT: Any = object()
_TOO_LATE = {
    "transfer_to_agent": "It asked for a transfer to the agent {}, which has not been made.",
    "escalate": "It asked to escalate, which has not been done.",
}
CANNOT_ASK = (
    "The tool asked for a confirmation or a sign-in after it had gone to the background, where "
    "nobody can be asked. What it asked about has not been done."
)

#: The states of the replies that have a call in the background, oldest first.
_detached: list["_SharedState"] = []


class _SharedState:
    """The state that the `background` calls of one reply read and write."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.cache = JobCache.of(scope_of(batch.session))
        #: Under a harness, the lock has the copy of the session that the next turn will use.
        self.session_lock = SessionLock.find(batch.session)
        self.values = batch.session.state
        #: What each key held before a `background` call first touched it.
        self.before: dict[str, Any] = {}
        #: Sync tools use the state from other threads.
        self.lock = threading.Lock()
        self.calls: dict[Member, LastingContext] = {}
        #: What each finished call wrote. These are not copies, since ADK merges by identity.
        self.writes: dict[Member, dict[str, Any]] = {}
        #: The calls that have ended as jobs, with a result.
        self.finished_jobs: set[Member] = set()
        #: What each written key held when it last went into a response or a job's result.
        self.last_reported: dict[str, Any] = {}
        batch.on_answered = self._detach

    def remember_original(self, key: str) -> None:
        if key not in self.before:
            self.before[key] = _copied(key, self.values.get(key, _ABSENT))

    def _detach(self) -> None:
        """Part the running calls' state from the session's, once ADK has answered the reply.

        A tool may still hold a list or a dict from the state, so the session gets the copies.
        """
        left = {member: call for member, call in self.calls.items() if not call.is_merged}
        if not left:
            return
        done = {key for member in left.keys() & self.finished_jobs for key in self.writes[member]}
        self.record_answered_writes()
        with self.lock:
            live = self.values
            self.values = dict(live)
            for key, value in self.values.items():
                if key not in self.before:
                    self.values[key] = _copied(key, value)
                elif self.before[key] is _ABSENT:
                    del live[key]
                else:
                    live[key] = _copied(key, self.before[key])

            # ADK is about to store the quick calls' writes. Merge the finished jobs' into them.
            newest = {key: _copied(key, self.merged(key)) for key in done}
            live.update(item for item in newest.items() if not _is_stored(item[0]))
            for member in self.batch.members:
                delta = member.context.actions.state_delta
                for key in delta.keys() & self.before.keys():
                    self.last_reported[key] = _plain(self.values.get(key))
                    is_latest = key in newest or delta[key] is self.values.get(key)
                    delta[key] = newest[key] if key in newest else _copied(key, delta[key])
                    if is_latest:  # ADK finds the last writer by the object's identity.
                        live[key] = delta[key]
        for call in left.values():
            call.detach(self.values)
        if not all(call.ended.done() for call in left.values()):
            _detached.append(self)

    def record_answered_writes(self) -> None:
        for member in self.batch.members:
            if member.is_answered and member not in self.writes:
                self.writes[member] = dict(member.context.actions.state_delta)

    def changed_in_place(self, keys: set[str]) -> dict[str, Any]:
        """The values that were mutated without an assignment.

        ADK stores such a change only if another call of the reply has assigned that object.
        """
        changed = {}
        for key in keys & self.last_reported.keys():
            value = self.values.get(key)
            is_written = any(delta.get(key, _ABSENT) is value for delta in self.writes.values())
            if is_written and _plain(value) != self.last_reported[key]:
                changed[key] = value
        return changed

    def merged(self, key: str) -> Any:
        """As ADK merges: in call order, and then the latest write if that is a list or a dict."""
        deltas = (self.writes.get(member, {}) for member in self.batch.members)
        written = [delta[key] for delta in deltas if key in delta]
        latest = self.values.get(key)
        if isinstance(latest, dict | list) and any(each is latest for each in written):
            written.append(latest)
        value = written[0]
        for each in written[1:]:
            value = _deep_merge(value, each)
        return value

    def share_with_later_replies(self, changes: dict[str, Any]) -> None:
        """Give these values to later replies' running calls, unless they have used the old ones."""
        if self not in _detached:
            return
        for later in _detached[_detached.index(self) + 1 :]:
            has_copied = any(call.view.has_copied for call in later.calls.values())
            if has_copied or later.cache is not self.cache:
                continue
            with later.lock:
                for key in changes.keys() - later.before.keys():
                    if _plain(later.values.get(key)) in self._known_values(key):
                        later.values[key] = _copied(key, changes[key])

    def _known_values(self, key: str) -> list[Any]:
        """The values that this reply has seen or written. Any other was set by somebody else."""
        written = (delta[key] for delta in self.writes.values() if key in delta)
        return [_plain(each) for each in (self.before.get(key), *written)]


class _StateView(MutableMapping[str, Any]):
    """One call's view of the shared state, which records the keys that the call reads."""

    def __init__(self, shared: _SharedState) -> None:
        self._shared = shared
        #: The keys that the call has asked for by name, before writing them.
        self.read: set[str] = set()
        #: Whether the call has copied the whole state, as an `AgentTool` does.
        self.has_copied = False
        self._written: set[str] = set()
        self._being_copied: set[str] = set()

    def _note_read(self, key: str) -> None:
        self._shared.remember_original(key)
        if key in self._being_copied:
            self._being_copied.remove(key)
        elif key not in self._written:
            self.read.add(key)

    def __contains__(self, key: Any) -> bool:
        with self._shared.lock:
            self._note_read(key)
            return key in self._shared.values

    def __getitem__(self, key: str) -> Any:
        with self._shared.lock:
            self._note_read(key)
            return self._shared.values[key]

    def __setitem__(self, key: str, value: Any) -> None:
        with self._shared.lock:
            self._shared.remember_original(key)
            self._written.add(key)
            self._shared.values[key] = value

    def __delitem__(self, key: str) -> None:
        with self._shared.lock:
            self._shared.remember_original(key)
            del self._shared.values[key]

    def keys(self) -> KeysView[str]:
        """A copy, such as `dict.update`, calls this and then gets each value, which is no read."""
        with self._shared.lock:
            self.has_copied = True
            self._being_copied = set(self._shared.values)
            return dict(self._shared.values).keys()

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._shared.values))

    def __len__(self) -> int:
        return len(self._shared.values)


class LastingContext:
    """Holds the `context` that the tool gets in place of ADK's.

    Call `merge` if ADK gets the tool's own response, or `late` if a job does. Then call `end`.
    """

    def __init__(self, member: Member, *, is_serial: bool) -> None:
        real = member.context
        #: Whether the call runs only after the reply's earlier sync calls have ended.
        self.is_serial = is_serial
        self.member = member
        self.is_merged = False
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        if member.batch.shared is None:
            member.batch.shared = _SharedState(member.batch)
        self._shared: _SharedState = member.batch.shared
        self._shared.calls[member] = self
        self.view = _StateView(self._shared)

        self.run = real.get_invocation_context()
        #: Set when the user stops the run in which the call was made.
        self.stopped = _adk.shield_from_abort(self.run)
        # A context takes its state from the session when it is made.
        self.run.session = real.session.model_copy(update={"state": self.view})
        self.context = ToolContext(
            self.run,
            function_call_id=real.function_call_id,
            tool_confirmation=real.tool_confirmation,
        )
        self.run.session = real.session
        for name, value in vars(real).items():  # Attributes that a before-tool callback has set.
            vars(self.context).setdefault(name, value)

    def earlier_serial_calls(self) -> "list[asyncio.Future[None]]":
        """A future for each earlier sync call of the reply that is still running."""
        calls = list(self._shared.calls.values())
        ahead = calls[: calls.index(self)] if self.is_serial else []
        return [each.ended for each in ahead if each.is_serial and not each.ended.done()]

    @property
    def asks_the_client(self) -> bool:
        actions = self.context.actions
        return bool(actions.requested_tool_confirmations or actions.requested_auth_configs)

    def merge(self) -> None:
        """Copy the call's actions to ADK's own context."""
        self.is_merged = True
        merge_actions(self.context.actions, self.member.context.actions)
        run = _adk.run_of(self.member.context)
        run.end_invocation |= self.run.end_invocation
        if self.run.is_aborted:
            run.abort()

    def detach(self, state: dict[str, Any]) -> None:
        session = self.run.session
        self.run.session = session.model_copy(update={"state": state, "events": session.events[:]})

    def end(self) -> None:
        self.ended.set_result(None)
        calls = self._shared.calls.values()
        if self._shared in _detached and all(each.ended.done() for each in calls):
            _detached.remove(self._shared)

    def late(self) -> Late:
        """The call's state changes, artifacts and actions, to be stored with the job's result."""
        shared = self._shared
        actions = self.context.actions
        shared.record_answered_writes()
        shared.finished_jobs.add(self.member)
        writes = shared.changed_in_place(self.view.read) | actions.state_delta
        shared.writes[self.member] = writes
        shared.last_reported.update((key, _plain(shared.values.get(key))) for key in writes)
        changes = {key: shared.merged(key) for key in writes}
        shared.share_with_later_replies(changes)

        # A `temp:` key may hold a credential, so it goes straight to the run, if that is open.
        temp = {key: changes.pop(key) for key in list(changes) if not _is_stored(key)}
        if shared.batch.is_answered:
            (shared.session_lock or shared.batch).session.state.update(temp)

        notes = self._actions_not_applied()
        state = plain(changes)
        before = {key: _plain(shared.before.get(key)) for key in state}
        if len(to_bytes([state, before])) > 2 * _MAX_STATE_BYTES:
            notes.append(f"Its changes to the state's {', '.join(state)} are too large to keep.")
            state = before = {}
        read = filter(_is_stored, self.view.read)
        real = self.member.context.actions
        return Late(
            state=state,
            state_before=before,
            read={key: digest(_plain(shared.before[key])) for key in read},
            copied=tuple(state) if self.view.has_copied else (),
            merged_calls=tuple(
                each.context.function_call_id or "" for each in shared.finished_jobs
            ),
            ended_first=not shared.batch.is_answered,
            temp_keys=tuple(temp),
            artifacts=actions.artifact_delta,
            widgets=tuple(plain(actions.render_ui_widgets or [])),
            skips_summary=bool(actions.skip_summarization or real.skip_summarization),
            not_applied=tuple(notes),
        )

    def _actions_not_applied(self) -> list[str]:
        notes = []
        for name, text in _TOO_LATE.items():
            asked = getattr(self.context.actions, name)
            if asked:
                notes.append(text.format(asked))
        if self.run.end_invocation or self.run.is_aborted:
            notes.append("It asked to end its run, which had moved on by then.")
        if self.asks_the_client:
            notes.append(CANNOT_ASK)
        return notes


def _is_stored(key: str) -> bool:
    return not key.startswith("temp:")


def _copied(key: str, value: Any) -> Any:
    """A `temp:` key may hold a client, which cannot be copied."""
    if value is _ABSENT:
        return value
    if _is_stored(key):
        return copy.deepcopy(value)
    return copy.copy(value) if isinstance(value, dict | list | set) else value


def _plain(value: Any) -> Any:
    return None if value is _ABSENT else plain(value)


def _deep_merge(first: Any, second: Any) -> Any:
    if not (isinstance(first, dict) and isinstance(second, dict)):
        return second
    return first | {key: _deep_merge(first.get(key), value) for key, value in second.items()}
