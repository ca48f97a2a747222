"""One task of a remote agent, as the body of a job."""

import itertools
import re
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import cache
from typing import Any

import httpx
from a2a import types
from a2a.client import A2ACardResolver, Client, ClientConfig, create_client
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH
from a2a.utils.errors import TaskNotCancelableError, TaskNotFoundError
from google.adk.tools import LongRunningFunctionTool
from google.genai import types as genai
from pydantic import BaseModel

from .. import Job, JobError, long_running
from .._core.address import Address
from .._core.identity import fingerprint
from .._core.ids import digest
from .._core.limits import require_positive
from .._core.values import MAX_STEP_BYTES, to_bytes
from .._tools import asking
from .._tools.headers import HeaderProvider, context_of, headers_for, identity_of
from . import _parts

_REQUEST_SECONDS = 60
_BINDINGS = ("JSONRPC", "HTTP+JSON")
_OPEN = ("unspecified", "submitted", "working")

#: The cards that this process has fetched, by URL and credentials. A card may hold a secret URL.
_cards: dict[object, types.AgentCard] = {}
_MAX_CARDS = 1000


def remote_agent(
    url: str,
    *,
    name: str,
    description: str,
    headers: Mapping[str, str] | None = None,
    header_provider: HeaderProvider | None = None,
    poll_seconds: float = 2,
    stored_name: str | None = None,
    **options: Any,
) -> LongRunningFunctionTool:
    """A tool that gives a `request` to an A2A agent, and whose job is that agent's task.

    Args:
        url: The agent's base URL, or that of its card at the well-known path.
        name: The tool's name.
        description: Tells the model what the agent is good for.
        headers: Sent with each request, such as `Authorization`. They are never stored.
        header_provider: As in ADK: gives more headers, such as a user's own credentials. It is
            called for each request, with a context that has the job's user, app and session id.
        poll_seconds: How often the agent is asked about its task.
        stored_name: As `name` of `long_running`. With one, open jobs outlast a change of headers.
        options: Those of `long_running`, such as `check_ins` or `deadline_seconds`.
    """
    if not isinstance(url, str) or not url.startswith(("http://", "https://")):
        raise ValueError("The URL of an A2A agent must begin with http:// or https://.")
    if not isinstance(name, str) or not name.isidentifier():
        raise ValueError(f"name must suit a tool: letters, digits and underscores, not {name!r}.")
    require_positive("poll_seconds", poll_seconds)
    if not (header_provider is None or callable(header_provider)):
        raise TypeError(
            "header_provider must be a function of the context. Give a dict as headers."
        )

    sent = dict(headers or {})

    async def body(request: str, job: Job) -> Any:
        return await _Conversation(url, name, sent, header_provider, job).run(request, poll_seconds)

    body.__name__ = name
    body.__qualname__ = f"remote_agent.<locals>.{name}"
    body.__doc__ = description
    vars(body)["remote"] = (url, sent, identity_of(header_provider))
    stored_name = stored_name or _name_in_store(body.__qualname__, url, sent)
    return LongRunningFunctionTool(
        long_running(name=stored_name, restartable=True, **options)(body)
    )


def _name_in_store(qualname: str, url: str, headers: Mapping[str, str]) -> str:
    """Stored jobs have these names, so the formula must not change."""
    name = f"{__name__}.{qualname}#{digest([qualname, [None, repr(url)], 'None', 'None'])[:12]}"
    return f"{name}-{fingerprint(headers)}" if headers else name


def _origin(url: str) -> str:
    """As httpx reads it, without a default port. Google serves each API under an mTLS name too."""
    try:
        parsed = httpx.URL(url)
    except httpx.InvalidURL:
        return "an invalid address"
    host = re.sub(r"\.mtls(?=\.googleapis\.com$)", "", parsed.netloc.decode())
    return f"{parsed.scheme}://{host}"


class _Task(BaseModel):
    """As much of a task as the job needs."""

    id: str = ""
    context_id: str = ""
    state: str
    #: Tells one request for input from the next.
    status_id: str = ""
    message: str = ""
    #: The calls at which an ADK agent has stopped. An older journal has None.
    calls: list[dict[str, Any]] | None = None
    result: Any = None
    #: Whether the result is left out, because it has files or is too large for a step.
    is_large: bool = False


class _Conversation:
    def __init__(
        self,
        url: str,
        name: str,
        headers: Mapping[str, str],
        provider: HeaderProvider | None,
        job: Job,
    ) -> None:
        self._url = url
        self._headers = headers
        self._provider = provider
        self._job = job
        self._who = f"The agent behind {name}"
        self._address = Address(url)
        caller = (job.app_name, job.user_id) if provider else None
        self._card_key = (url, frozenset(headers.items()), caller)
        self._large_result: Any = None

    async def run(self, request: str, poll_seconds: float) -> Any:
        job = self._job
        await job.step("find", self._find, retries=4)
        task: _Task = await job.step(
            "send", self._send, request, 0, None, undo=self._cancel, repeat=False
        )
        answered = None
        for turn in itertools.count(1):
            if self._is_open(task, answered):
                task = await job.poll(self._check, task.id, answered, every=poll_seconds)
            if task.state not in ("input_required", "auth_required"):
                break
            try:
                answer = await self._answer(task)
            except JobError:
                # The error that ended the job matters more than this one.
                with suppress(Exception):
                    await job.step("give up", self._cancel, task, retries=4)
                raise
            answered = task.status_id
            await job.step(f"answer {turn}", self._send, answer, turn, task, retries=8)
        if task.state != "completed":
            raise JobError(f"The agent says that its task is {task.state}. {task.message}".strip())
        return await self._fetch_result(task) if task.is_large else task.result

    async def _answer(self, task: _Task) -> Any:
        ask = self._job.ask
        message = task.message or "The agent needs more from you. What now?"
        if task.calls is None:  # If its wording changed, the question would be asked again.
            return await ask(message)
        if task.calls:
            calls = [genai.FunctionCall.model_validate(each) for each in task.calls]
            return genai.Content(parts=await asking.respond(ask, self._who, calls))
        return await asking.request_input(ask, self._who, message)

    async def _fetch_result(self, task: _Task) -> Any:
        """The task's result.

        It is fetched again only if the job was interrupted just after it came.
        """
        if self._large_result is None and task.id:
            await self._get(task.id)
        if self._large_result is None:
            raise JobError("The agent's reply was lost when this job was interrupted.")
        return self._large_result

    @staticmethod
    def _is_open(task: _Task, answered: str | None) -> bool:
        if task.state == "auth_required":  # It goes on by itself, unless it waits for a response.
            return not task.calls
        # A server that has taken an answer may drop its question before it changes the state.
        is_answered = task.state == "input_required" and (answered or "").endswith(task.status_id)
        return task.state in _OPEN or is_answered

    async def _find(self) -> Any:
        """Wait for the agent to be up. It stores nothing, but an older journal has a card here."""
        await self._fetch_card()

    async def _fetch_card(self) -> types.AgentCard:
        # The resolver would put the card's path after a query, so that is given with the path.
        base, mark, query = self._url.partition("?")
        base = base.removesuffix(AGENT_CARD_WELL_KNOWN_PATH)
        if len(_cards) >= _MAX_CARDS:
            _cards.clear()
        async with self._http() as http:
            resolver = A2ACardResolver(http, base, AGENT_CARD_WELL_KNOWN_PATH + mark + query)
            card = await resolver.get_agent_card()
        for interface in card.supported_interfaces:
            self._refuse_another_origin(interface)
        _cards[self._card_key] = card
        return card

    def _refuse_another_origin(self, interface: types.AgentInterface) -> None:
        """Requests carry the user's words and credentials, so a card may not divert them."""
        if (interface.protocol_binding or _BINDINGS[0]) not in _BINDINGS:
            return
        given = _origin(self._url)
        named = _origin(interface.url)
        if named != given:
            raise JobError(
                f"{self._who} has a card that names {named}, and not {given}, where the card is. "
                "Nothing was sent there. Correct the card, or give remote_agent that address."
            )

    async def _send(self, content: Any, turn: int, task: _Task | None) -> _Task:
        # The id is the same on a repeat, for an agent that looks out for those.
        message = types.Message(
            message_id=f"{self._job.id}-{turn}", role=types.Role.ROLE_USER, parts=_parts.of(content)
        )
        if task:
            now = await self._get(task.id)
            if (now).status_id != task.status_id:
                return now  # An earlier try got through, or the agent has stopped asking.
            message.task_id = task.id
            message.context_id = task.context_id
        request = types.SendMessageRequest(message=message)
        async with self._client() as client:
            [reply] = [each async for each in client.send_message(request)]
        if reply.HasField("task"):
            return self._read(reply.task)
        return self._with_result(_Task(state="completed"), [], reply.message)

    async def _check(self, task_id: str, answered: str | None) -> _Task | None:
        task = await self._get(task_id)
        if not self._is_open(task, answered):
            return task
        if task.state == "auth_required":
            self._job.report(0, message=f"{self._who} waits for a sign-in. {task.message}".strip())
        elif task.state in _OPEN and task.message:
            self._job.report(0, message=task.message)
        return None

    async def _get(self, task_id: str) -> _Task:
        async with self._client() as client:
            reply = await client.get_task(types.GetTaskRequest(id=task_id, history_length=0))
        return self._read(reply)

    async def _cancel(self, task: _Task) -> None:
        if task.id:
            async with self._client() as client:
                with suppress(TaskNotCancelableError, TaskNotFoundError):
                    await client.cancel_task(types.CancelTaskRequest(id=task.id))

    def _read(self, task: types.Task) -> _Task:
        status = task.status
        state = types.TaskState.Name(status.state).removeprefix("TASK_STATE_").lower()
        calls = _parts.open_calls(status.message) if state.endswith("_required") else []
        read = _Task(
            id=task.id,
            context_id=task.context_id,
            state=state,
            status_id=f"{status.message.message_id} {status.timestamp.ToNanoseconds()}",
            message=self._address.hide_in_words(_parts.words(status.message)),
            calls=self._address.hide(calls),
        )
        if state != "completed":
            return read
        return self._with_result(read, task.artifacts, status.message)

    def _with_result(
        self, task: _Task, artifacts: Sequence[types.Artifact], message: types.Message
    ) -> _Task:
        result = _parts.result(artifacts, message, self._address.hide)
        with suppress(TypeError):  # It has files.
            if len(to_bytes(result)) <= MAX_STEP_BYTES // 2:
                return task.model_copy(update={"result": result})
        self._large_result = result
        return task.model_copy(update={"is_large": True})

    @asynccontextmanager
    async def _http(self) -> AsyncIterator[httpx.AsyncClient]:
        """An HTTP client for one request, with headers of its own."""
        headers = await headers_for(context_of(self._job), self._provider, self._headers)
        self._address.add_headers(headers)
        with self._address.hidden_in_errors(), self._address.hidden_in_logs():
            async with httpx.AsyncClient(
                headers=headers, timeout=_REQUEST_SECONDS, verify=_tls()
            ) as http:
                try:
                    yield http
                except Exception as error:
                    hidden = self._address.hide(str(error))
                    if hidden != str(error):
                        raise ConnectionError(hidden) from None
                    raise

    @asynccontextmanager
    async def _client(self) -> AsyncIterator[Client]:
        card = _cards.get(self._card_key) or await self._fetch_card()
        for interface in card.supported_interfaces:
            if "://" in interface.url:
                self._address.add_url(interface.url)
        async with self._http() as http:
            config = ClientConfig(
                streaming=False,
                polling=True,
                httpx_client=http,
                supported_protocol_bindings=list(_BINDINGS),
            )
            try:
                yield await create_client(card, config)
            except TaskNotFoundError:
                raise JobError("The agent has forgotten its task.") from None
            except Exception:
                _cards.pop(self._card_key, None)  # The agent may have moved.
                raise


# Loading the certificates for each check would cost more than the check.
_tls = cache(httpx.create_ssl_context)
