"""A user's conversations, as the page lists them: titles, questions and the latest news."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

from google.adk.events import Event
from google.adk.runners import Runner
from google.adk.sessions import Session

from ... import _adk, _engine
from ..._core.marks import Speech, Update
from ..._core.queries import Filter
from ..._core.record import Scope
from ..._core.text import one_line
from ..._delivery import services
from ..._delivery.reading import from_model, from_user, is_app_call, mark_of, text_of
from ..._delivery.transcript import Transcript

_TITLED = 100
_KEPT_OUTLINES = 20_000


class _Outline(NamedTuple):
    title: str = ""
    #: Whether the agent itself waits for the user, as opposed to one of its jobs.
    asks: bool = False
    #: What the agent has last said since the user's last message, and when.
    news: str = ""
    news_at: float = 0


class Conversations:
    def __init__(self, *, is_operator: bool) -> None:
        self._is_operator = is_operator
        self._outlines = OrderedDict[Scope, tuple[float, _Outline]]()

    async def of(self, runner: Runner, user_id: str) -> list[dict[str, Any]]:
        """The sessions, newest first. The newest have their first message as a title."""
        app = runner.app_name
        found = await runner.session_service.list_sessions(app_name=app, user_id=user_id)
        newest = sorted(found.sessions, key=lambda session: -session.last_update_time)
        asking = await self._sessions_with_a_question(app, user_id)
        listed = []
        for n, session in enumerate(newest):
            scope = Scope(app, user_id, session.id)
            outline = await self._outline(runner, scope, session) if n < _TITLED else _Outline()
            listed.append(
                {
                    "agent": app,
                    "id": session.id,
                    "updated_at": session.last_update_time,
                    "title": outline.title,
                    "needs_answer": outline.asks or session.id in asking,
                    "news": outline.news,
                    "news_at": outline.news_at,
                }
            )
        return listed

    async def _sessions_with_a_question(self, app: str, user_id: str) -> set[str]:
        engine = await _engine.get()
        pending = Filter(app=app, user=user_id, states=["pending"])
        return {
            job.scope.session
            for job in await engine.store.find(pending)
            if self._is_operator or (job.question and not job.question.operator_only)
        }

    async def _outline(self, runner: Runner, scope: Scope, listed: Session) -> _Outline:
        """A session is read again only when it has changed."""
        known = self._outlines.pop(scope, None)
        if known is None or known[0] != listed.last_update_time:
            session = await services.read(runner.session_service, scope)
            known = (listed.last_update_time, _outline(session or listed))
        self._outlines[scope] = known
        if len(self._outlines) > _KEPT_OUTLINES:
            self._outlines.popitem(last=False)
        return known[1]


def _outline(session: Session) -> _Outline:
    title = one_line(next(filter(None, map(_title_of, session.events)), ""), 80)
    transcript = Transcript(session)
    since_message = transcript.events[transcript.last_message + 1 :]
    to_confirm = any(call.name == _adk.CONFIRMATION for call in transcript.unanswered())
    asks = _has_asked(since_message) or to_confirm
    for event in reversed(since_message):
        if from_model(event) and text_of(event).strip():
            return _Outline(title, asks, one_line(text_of(event), 200), event.timestamp)
    return _Outline(title, asks)


def _title_of(event: Event) -> str:
    """The user's words, or for a job that the app has started, its first text argument."""
    for call in event.get_function_calls():
        if is_app_call(call.id):
            texts = (each for each in (call.args or {}).values() if isinstance(each, str))
            return next(texts, "") or call.name or ""
    return text_of(event) if from_user(event) else ""


def _has_asked(events: Sequence[Event]) -> bool:
    """A job's question that the agent only passes on does not count: its card may answer it."""
    has_asked = is_relayed = False
    for mark in map(mark_of, events):
        if isinstance(mark, Update) and (mark.final or mark.question):
            has_asked = False
            is_relayed = not mark.final
        elif isinstance(mark, Speech) and mark.hand_back:
            has_asked = not is_relayed
    return has_asked
