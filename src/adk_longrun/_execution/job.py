"""The handle that a job's body holds."""

import inspect
import os
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from .._core.errors import JobError
from .._core.function import check_question, check_topic
from .._core.ids import branch_tag, split_id
from .._core.limits import RateLimit, require_positive
from . import finally_blocks
from .channel import StopReason
from .map import Map
from .operations import Operations, running
from .pacing import check_limit
from .steps import Step


class Job:
    """A running job, as its body sees it. Annotate a parameter with `Job` to receive one.

    `Job("any-id")` serves to test a bare body. Its steps run and are not stored.
    """

    def __init__(
        self,
        id: str,
        *,
        context: Any = None,
        app_name: str = "app",
        user_id: str = "user",
        session_id: str = "session",
        tenant: str | None = None,
        _operations: Operations | None = None,
    ) -> None:
        #: In a later round or a branch it is longer, so that keys made from it differ.
        self.id = id
        #: What `prepare` returned.
        self.context = context
        self.app_name = app_name
        self.user_id = user_id
        self.session_id = session_id
        #: What `configure(tenant=)` gave for the call. By default it is the user's id.
        self.tenant = user_id if tenant is None else tenant
        self._operations = _operations or Operations.bare()
        self._run_state = self._operations.run_state

    @property
    def stop_reason(self) -> StopReason | None:
        """Why this run is ending: "cancelled", "deadline", "shutdown" or "parked".

        It is "parked" whenever the body will run again, so that is no time to clean up.
        """
        if self._run_state.stop_reason:
            self._run_state.notice_stop()
        branch = running.get()  # A map's function may use the body's `job`, which it captures.
        is_ours = branch and branch.replay.journal is self._operations.replay.journal
        return (branch if branch and is_ours else self._operations).cleanup.stop_reason()

    @property
    def callback_url(self) -> str:
        """An unguessable URL, the same on every replay. A POST there is a signal to this job.

        Add `?topic=` and a word, to give its signals that topic.
        """
        url = self._operations.callback_url
        if url:
            return url
        raise JobError(
            "job.callback_url needs LONGRUN_PUBLIC_URL: the address at which others reach the "
            "router, with its prefix."
        )

    def report(self, done: float, total: float | None = None, message: str | None = None) -> None:
        """Say how far the work has come. Cheap enough to call for every row.

        Raises `asyncio.CancelledError` once the job has been cancelled or is past its deadline.
        """
        run_state = self._run_state
        try:
            if 0 <= done < run_state.limit and total == run_state.total:
                run_state.latest = (done, total, message)
                return
        except TypeError:
            pass
        run_state.report(done, total, message)

    def log(self, text: str) -> None:
        """Add to the job's log, whose tail can be read while it runs."""
        self._run_state.log(str(text))

    def emit(self, data: Any) -> None:
        """Tell the model of a finding: any JSON. It arrives once, and earns a turn.

        Raises `JobError` past a limit, and `asyncio.CancelledError` as `report` does.
        """
        self._run_state.emit(data)

    def start_over(self, **arguments: Any) -> NoReturn:
        """End this run, and begin the body anew with no steps, waits or undos, as the same job.

        An argument that is left out keeps its value. To carry something over that the model is not
        to pass, give the body a parameter with an underscore, such as `_cursor: int = 0`.
        """
        operations = self._operations
        if self._run_state.branch or self._run_state.inside is not None:
            raise JobError("job.start_over cannot be used inside a step, a check or a map.")
        if not operations.next_round:
            raise JobError("A bare Job cannot start over. Test this body with virtual_time.")
        operations.replay.end(operations.replay.check_end(operations.next_round(arguments)))

    def attach(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        data: bytes | None = None,
        name: str | None = None,
        mime_type: str | None = None,
    ) -> None:
        """Copy a file, or bytes, now. The user gets it as an ADK artifact when the job ends.

        Args:
            name: The artifact's name, by default the file's. Attaching it again replaces it.
            mime_type: By default it is guessed from the name.
        """
        if (path is None) == (data is None):
            raise TypeError("job.attach takes either a path or data=.")
        if data is not None and not (isinstance(data, bytes | bytearray) and name):
            raise TypeError("job.attach(data=) takes bytes, and needs a name=.")
        if not all(isinstance(each, str | None) for each in (name, mime_type)):
            raise TypeError("The name and the mime_type of a file must be text.")
        file = None if path is None else Path(path).absolute()
        self._operations.attachments.attach(file, data, name, mime_type)

    def set_state(self, key: str, value: Any) -> None:
        """Set a key of the session's state. It arrives with the `done` response."""
        self._run_state.set_state(key, value)

    def nudges(self) -> list[str]:
        """The messages that the agent has sent with `nudge_job` since the last call."""
        return self._run_state.unread_nudges()

    # These are not `async def`, so that a sync body gets an error and not an idle coroutine.

    def step(
        self,
        name: str,
        func: Callable[..., Any],
        *args: Any,
        retries: int = 0,
        undo: Callable[[Any], Any] | None = None,
        repeat: bool = True,
        limit: RateLimit | None = None,
    ) -> Coroutine[Any, Any, Any]:
        """Run `func(*args)`, sync or async, and store its value. A replay gets the stored value.

        Args:
            name: Unique within the job.
            retries: How many more tries an exception earns. `JobError` earns none.
            undo: Called with the value if the job is later cancelled or passes its deadline.
            repeat: Whether the step may run again after a crash has cut it off.
            limit: Each try waits for its turn under this.
        """
        step = Step(name, func, args, retries, undo, repeat, limit, finally_blocks.cause())
        self._operations.replay.check_allowed(
            "job.step(undo=)" if undo else "job.step", replays=bool(undo)
        )
        step = replace(step, captures=self._operations.captures(func, args))
        return self._operations.steps.run(step)

    def map(
        self,
        name: str,
        func: Callable[[Any, "Job"], Any],
        items: Iterable[Any],
        concurrency: int = 10,
    ) -> Coroutine[Any, Any, list[Any]]:
        """Run `func(item, job)`, sync or async, for each item, and give the values in order.

        Each call gets a `Job` with steps and waits of its own. A failure stops the others.

        Args:
            name: Unique within the job.
            concurrency: How many items may be under way at once, working or waiting.
        """
        if self._run_state.branch:
            raise JobError("A map's function cannot call job.map. Make the items one flat list.")
        self._check_wait_allowed("job.map", replays=False)
        return Map(self._operations, self._of_branch, name, func, items, concurrency).run()

    def _check_wait_allowed(self, what: str, *, replays: bool = True) -> None:
        self._operations.replay.check_allowed(what, replays=replays)
        self._operations.cleanup.refuse_wait(what)

    def _of_branch(self, operations: Operations) -> "Job":
        tag = branch_tag(operations.replay.journal.round, operations.run_state.branch or "")
        return Job(
            f"{split_id(self.id)[0]}-{tag}",
            context=self.context,
            app_name=self.app_name,
            user_id=self.user_id,
            session_id=self.session_id,
            tenant=self.tenant,
            _operations=operations,
        )

    def sleep(self, seconds: float) -> Coroutine[Any, Any, None]:
        """Wait, across restarts too."""
        if seconds != 0:
            require_positive("seconds", seconds)
        self._check_wait_allowed("job.sleep")
        return self._operations.waits.sleep(seconds)

    def poll(
        self,
        check: Callable[..., Any],
        *args: Any,
        every: float = 10,
        limit: RateLimit | None = None,
    ) -> Coroutine[Any, Any, Any]:
        """Call `check(*args)` every few seconds, and at each signal, until it is not None.

        A `JobError` from `check` ends the wait. So do six hours of nothing but other exceptions.
        With a `limit`, each check waits for its turn.
        """
        require_positive("every", every)
        check_limit(limit)
        if not callable(check):
            raise JobError("job.poll takes a function and its arguments, not a call of it.")
        with suppress(ValueError):  # A builtin has no signature.
            # Otherwise the poll would retry the TypeError for hours.
            inspect.signature(check).bind(*args)
        self._check_wait_allowed("job.poll")
        return self._operations.waits.poll(
            check, args, every, limit, self._operations.captures(check, args)
        )

    def receive(
        self, expires_seconds: float | None = None, topic: str | None = None
    ) -> Coroutine[Any, Any, Any]:
        """The data of the topic's next signal, even an early one. `TimeoutError` on expiry."""
        if expires_seconds is not None:
            require_positive("expires_seconds", expires_seconds)
        check_topic(topic)
        self._check_wait_allowed("job.receive")
        return self._operations.waits.receive(expires_seconds, topic)

    def ask(
        self,
        question: str,
        choices: Sequence[str] | None = None,
        expires_seconds: float | None = None,
        default: Any = None,
        operator_only: bool = False,
    ) -> Coroutine[Any, Any, Any]:
        """Ask a person, and give their answer. The job is `pending` meanwhile.

        Args:
            choices: The answers that are accepted. Without it, any JSON is.
            expires_seconds: How long they have.
            default: The answer if they miss that. Without it, `TimeoutError` is raised.
            operator_only: Accept no answer from the conversation. Use it for money.
        """
        asked = check_question(choices, expires_seconds, default, operator_only)
        self._check_wait_allowed("job.ask")
        return self._operations.waits.ask(asked.but(text=str(question)), expires_seconds)


def operations_of(job: Job) -> Operations:
    """The parts behind a `Job`, for the library's own code that runs in a body."""
    return job._operations  # noqa: SLF001
