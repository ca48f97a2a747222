"""`Jobs`: read and steer jobs from Python."""

import asyncio
import builtins
import logging
from typing import TYPE_CHECKING, Any, Literal, get_args

from .. import _engine
from .._core import clock
from .._core.errors import JobRefused
from .._core.function import check_topic
from .._core.identity import check_name
from .._core.queries import Filter
from .._core.record import Record, State
from .._engine import descriptions
from .._engine.job_cache import JobCache

if TYPE_CHECKING:
    from google.adk.agents.readonly_context import ReadonlyContext

_STOP_SECONDS = 1.0
_UNDO_SECONDS = 5.0
_MAX_NUDGE_CHARS = 4000
_MAX_WHO_CHARS = 320

logger = logging.getLogger("adk_longrun")


class Jobs:
    """The job store. It describes a job as its response payload plus `name`, `args` and `state`.

    In a tool, pass the `tool_context`: only that conversation's jobs exist then, and a result that
    the tool reads costs the model no turn of its own. With no context, the caller is an operator:
    every job is in reach, and a description has more. An unknown id raises `JobNotFound`, and a
    refusal `JobRefused`.
    """

    def __init__(self, context: "ReadonlyContext | None" = None) -> None:
        self._cache: JobCache | None = None
        if context:
            # These import ADK, which would cost each of an operator's commands a second.
            from .._delivery.memo import memo_of
            from .._delivery.transcript import scope_of

            self._cache = JobCache.of(scope_of(context.session))
            self._memo = memo_of(context.session)
        self._scope = self._cache.scope if self._cache else None

    async def list(
        self,
        finished: int | None = 20,
        *,
        state: str | None = None,
        function: str | None = None,
        app: str | None = None,
        user: str | None = None,
        session: str | None = None,
        tenant: str | None = None,
        older_than_seconds: float | None = None,
        newer_than_seconds: float | None = None,
    ) -> builtins.list[dict[str, Any]]:
        """Every open job that matches, and the newest `finished` others (None: all), oldest first.

        `function` is a tool's name, or a function's name in the store. Ages count from the call.
        """
        if state is not None and state not in get_args(State):
            raise ValueError(f"state must be one of {', '.join(get_args(State))}, not {state!r}.")
        which = Filter(
            scope=self._scope,
            states=None if state is None else [state],
            function=function,
            app=app,
            user=user,
            session=session,
            tenant=None if tenant is None else str(tenant),
            created_before=_ago("older_than_seconds", older_than_seconds),
            created_after=_ago("newer_than_seconds", newer_than_seconds),
        )
        engine = await _engine.get()
        return await self._describe_all(await engine.list_jobs(which, finished))

    async def get(self, job_id: str) -> dict[str, Any]:
        return await self._describe(await self._find(job_id))

    async def cancel(
        self, job_id: str, *, by: Literal["agent", "user", "operator"] | None = None
    ) -> dict[str, Any]:
        """Cancel a job. If it has ended first, its `status` stays as it is.

        A failed job is given up: its steps are undone, and its context is erased.
        An operator also gives up a result that is kept for a graph, so that no run reuses it.
        `by` becomes its `cancelled_by`. It is "agent" in a tool, and otherwise "operator".
        """
        engine = await _engine.get()
        job_id = (await self._find(job_id)).id
        who = by or ("agent" if self._scope else "operator")
        record = await engine.cancel(job_id, who)
        # If this process has the job, give its body a moment to clean up and to undo its steps.
        loop = asyncio.get_running_loop()
        until = loop.time() + _STOP_SECONDS
        while record.holder == engine.process_id and loop.time() < until:
            await asyncio.sleep(0.02)
            record = await self._find(job_id)
        return await self._describe(record)

    async def nudge(self, job_id: str, message: str) -> dict[str, Any]:
        """Send a message that the job's body reads with `Job.nudges`."""
        if not isinstance(message, str) or not 0 < len(message.strip()) <= _MAX_NUDGE_CHARS:
            raise JobRefused(f"A nudge must be text of 1 to {_MAX_NUDGE_CHARS} characters.")
        engine = await _engine.get()
        job_id = (await self._find(job_id)).id
        return await self._describe(await engine.nudge(job_id, message))

    async def resolve(
        self, job_id: str, answer: Any, question_id: str | None = None, *, who: str | None = None
    ) -> dict[str, Any]:
        """Answer a person's task or a job's question. Only the first answer counts.

        `who` records who answered. Operators see it, and the model does not.
        """
        if who is not None and not (
            isinstance(who, str) and 0 < len(who.strip()) <= _MAX_WHO_CHARS
        ):
            raise JobRefused(f"who must be text of 1 to {_MAX_WHO_CHARS} characters.")
        engine = await _engine.get()
        job_id = (await self._find(job_id)).id
        by = "person" if self._scope else "operator"
        return await self._describe(await engine.resolve(job_id, answer, question_id, by, who))

    async def signal(
        self, job_id: str, data: Any = None, topic: str | None = None
    ) -> dict[str, Any]:
        """Wake a job's `poll`, or give `data` to its `receive` of this topic.

        With a branch's `job.id`, only that branch can take it. A job that has ended ignores it.
        """
        check_topic(topic)
        engine = await _engine.get()
        await self._find(job_id)  # This raises for a job that is out of reach.
        job_or_branch = str(job_id).strip()
        return await self._describe(await engine.signal(job_or_branch, data, topic))

    async def retry(self, job_id: str, *, force: bool = False) -> dict[str, Any]:
        """Start a new job that keeps a failed one's finished steps, for the same conversation.

        It needs `force` if a `repeat=False` step was cut off, or the job has cleaned up. For a
        cancelled job whose undo or clean-up has failed, this tries that again.
        """
        engine = await _engine.get()
        job_id = (await self._find(job_id)).id
        return await self._describe(await engine.retry(job_id, force))

    async def reassign(self, old: str, new: str) -> int:
        """Hand the open and failed jobs of the function named `old` to `new`. Returns how many."""
        if self._scope:
            raise JobRefused("Only an operator can reassign jobs.")
        engine = await _engine.get()
        return await engine.reassign(str(old), check_name(new))

    async def prune(self, older_than_seconds: float, *, abandoned: bool = False) -> int:
        """Delete delivered jobs that ended at least this long ago. Returns how many.

        With `abandoned`, results that have waited so long for their session are deleted too.
        """
        which = Filter(
            scope=self._scope,
            ended_before=_ago("older_than_seconds", older_than_seconds),
            delivered=None if abandoned else True,
        )
        engine = await _engine.get()
        return await engine.delete(await engine.store.prunable(which))

    async def erase(self, *, app: str, user: str, session: str | None = None) -> int:
        """Cancel and delete a user's jobs, and those of their inner agents. Returns how many."""
        if not isinstance(app, str) or not isinstance(user, str):
            raise ValueError("erase needs an app and a user.")
        engine = await _engine.get()
        if self._scope:
            session = self._scope.session if session is None else session
            if (app, user, session) != self._scope:
                return 0
        found = await engine.jobs_of(app, user, session)
        busy = [job for job in await engine.store.get_many(found) if not job.over]
        open_ids = [job.id for job in busy if not job.final]
        for job_id in open_ids:
            await engine.cancel(job_id)
        began = clock.now()
        while True:
            busy = await engine.store.get_many([job.id for job in busy])
            undoing = {job.id for job in busy if job.owes_replay and job.id in open_ids}
            running = [job for job in busy if job.claimed]
            timeout = _UNDO_SECONDS if undoing else _STOP_SECONDS
            if not (undoing or running) or clock.now() >= began + timeout:
                break
            await asyncio.sleep(0.1)
        for record in (each for each in running if each.id not in undoing):
            logger.warning(
                "The body of %s has not stopped. Restart worker %s to end it.",
                record.id,
                record.run.worker,
            )
        if not self._scope:
            await engine.sessions.owed.erase(app, user, session)
        found = await engine.jobs_of(app, user, session)
        count = await engine.delete([each for each in found if each not in undoing])
        if undoing:
            raise JobRefused(
                f"{count} jobs are erased. These are cancelled, but are not undone or cleaned up "
                f"yet: {', '.join(sorted(undoing)[:10])}. Erase again to delete them regardless."
            )
        return count

    async def _find(self, job_id: str) -> Record:
        engine = await _engine.get()
        return await engine.get(str(job_id).strip(), self._scope)

    async def _describe(self, record: Record) -> dict[str, Any]:
        return (await self._describe_all([record], with_steps=True))[0]

    async def _describe_all(
        self, records: builtins.list[Record], *, with_steps: bool = False
    ) -> builtins.list[dict[str, Any]]:
        engine = await _engine.get()
        if not self._cache:
            return await descriptions.for_operator(engine.store, records, with_steps)
        for record in records:
            self._memo.show(record)
        return await descriptions.for_conversation(engine.store, records)


def _ago(name: str, seconds: float | None) -> float | None:
    if seconds is not None and not seconds >= 0:
        raise ValueError(f"{name} must be 0 or more, not {seconds!r}.")
    return None if seconds is None else clock.now() - seconds
