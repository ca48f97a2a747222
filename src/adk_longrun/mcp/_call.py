"""One call of an MCP tool, as the body of a job."""

import asyncio
import itertools
import json
from contextlib import suppress
from typing import Any

from mcp import Client, types

from .. import Job, JobError
from .._core import mcp_content
from .._core.text import bounded
from .._core.values import MAX_STEP_BYTES, to_bytes
from .._execution.attachments import Parts
from .._tools import asking
from . import _tasks
from ._connection import Connection, RequestFailed

#: The reply to a call or a task, as it was on the wire.
Reply = dict[str, Any]

_LIST_SECONDS = 30
_USUAL_POLL_MS = 2000
_SENT_BACK = {"taskId", "requestState"}
#: Stored in place of a result that is too large for a step.
_LARGE = {"resultType": "large"}


async def list_tools(client: Client) -> list[types.Tool]:
    tools: list[types.Tool] = []
    cursors: list[str | None] = [None]
    async with asyncio.timeout(_LIST_SECONDS):
        while True:
            page = await client.list_tools(cursor=cursors[-1])
            tools += page.tools
            if page.next_cursor in cursors:  # An empty string is a valid cursor.
                return tools
            cursors.append(page.next_cursor)


def _seconds(poll_ms: float | None) -> float:
    return max((poll_ms or _USUAL_POLL_MS) / 1000, 0.1)


class Call:
    def __init__(self, connection: Connection, job: Job, tool: str, args: dict[str, Any]) -> None:
        self._connection = connection
        self._job = job
        self._tool = tool
        self._args = args
        #: The seconds between the checks of its task.
        self._every = 0.0
        self._large: Reply | None = None
        self._files = Parts(
            lambda data, name, kind: job.attach(data=data, name=name, mime_type=kind), job.id
        )

    async def run(self) -> Any:
        job = self._job
        answers = None
        state = None
        for turn in itertools.count(1):  # A server that needs input has the call made again.
            reply = await job.step(
                f"call {turn}", self._send, answers, state, repeat=False, undo=self._cancel
            )
            if reply.get("resultType") != "input_required":
                break
            answers = await self._answers(reply.get("inputRequests") or {})
            state = reply.get("requestState")
            await job.sleep(0 if answers else 1)
        if reply.get("resultType") == "task":
            reply = await self._follow(reply["taskId"], reply.get("pollIntervalMs"))
        return self._result(reply)

    async def _send(self, answers: Any, state: str | None) -> Reply:
        # Listing is safe to repeat. It finds a broken connection, and tells the SDK the schema.
        try:
            await self._connection.use(list_tools)
        except RequestFailed:
            await self._connection.use(list_tools)
        call = asyncio.create_task(self._connection.use(self._call, answers, state))
        while not self._job.stop_reason and not call.done():
            await asyncio.wait([call], timeout=0.2)
        await asyncio.wait([call], timeout=0.5)  # A task's id may be on its way.
        if call.cancel():  # The SDK tells the server.
            raise JobError("The call was interrupted. It may have partly run.")
        return self._storable(call.result())

    async def _call(self, client: Client, answers: Any, state: str | None) -> Reply:
        reply = await client.session.call_tool(
            self._tool,
            self._args,
            progress_callback=self._report,
            input_responses=answers,
            request_state=state,
            allow_input_required=True,
            allow_claimed=True,
        )
        if isinstance(reply, _tasks.NewTask):
            self._connection.open_tasks.add(reply.task_id)
        return self._masked(reply.model_dump(mode="json", by_alias=True, exclude_none=True))

    def _masked(self, reply: Reply) -> Reply:
        """The reply without its files and our secrets, since it is stored."""
        reply = mcp_content.without_base64(reply, self._files.file)
        masked = dict(reply)
        for key in reply.keys() - _SENT_BACK:
            is_words = key in ("statusMessage", "error") or bool(reply.get("isError"))
            if key == "result" and isinstance(reply[key], dict):  # A task's result is a reply too.
                masked[key] = self._masked(reply[key])
            else:
                masked[key] = self._connection.address.hide(reply[key], wide=is_words)
        return masked

    def _storable(self, reply: Reply) -> Reply:
        is_result = reply.get("resultType") not in ("input_required", "task")
        if not is_result or len(to_bytes(reply)) <= MAX_STEP_BYTES // 2:
            return reply
        self._large = reply
        return _LARGE

    def _hide(self, words: str) -> str:
        return self._connection.address.hide_in_words(words)

    async def _answers(self, requests: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(bounded(self._args, 2000)[0], ensure_ascii=False, sort_keys=True)
        who = f"The MCP server {self._connection.name}, running {self._tool} with {arguments},"
        answers: dict[str, Any] = {}
        for key, request in requests.items():
            params = request.get("params") or {}
            if params.get("mode") == "url":
                raise asking.no_credential(who)
            if request.get("method") != "elicitation/create":
                raise JobError(f"{who} asks for {request.get('method')}, which a job cannot give.")
            message = params.get("message") or "Go on?"
            form = params.get("requestedSchema") or {}
            try:
                content = await asking.request_input(
                    self._job.ask, who, message, {"properties": {}} | form
                )
                answers[key] = {"action": "accept", "content": content}
            except asking.Declined:
                answers[key] = {"action": "decline"}
        return answers

    async def _report(self, progress: float, total: float | None, message: str | None) -> None:
        with suppress(ValueError, asyncio.CancelledError):
            self._job.report(progress, total, message and self._hide(message))

    async def _follow(self, task_id: str, poll_ms: float | None) -> Reply:
        job = self._job
        answered: list[str] = []
        for turn in itertools.count(1):
            self._every = every = _seconds(poll_ms)
            # Over stdio only this process's server knows the task, so do not park.
            if self._connection.is_stdio:
                task = await job.step(f"wait {turn}", self._wait, task_id, answered, every)
            else:
                task = await job.poll(self._check, task_id, answered, every=every)
            poll_ms = task.poll_interval_ms or poll_ms
            if task.status == "working":  # The server wants to be asked at another pace.
                await (asyncio.sleep if self._connection.is_stdio else job.sleep)(_seconds(poll_ms))
                continue
            if task.status != "input_required":
                break
            try:
                answers = await self._answers(task.input_requests)
            except JobError:  # The task would otherwise wait for ever.
                await job.step("give up", self._cancel, {"resultType": "task", "taskId": task_id})
                raise
            await job.step(f"answer {turn}", self._update, task_id, answers, retries=8)
            answered += answers
        self._connection.open_tasks.discard(task_id)
        if task.status != "completed":
            cause = (task.error or {}).get("message") or task.status_message or "It gave no reason."
            raise JobError(
                self._hide(f"The MCP server says that the task is {task.status}. {cause}")
            )
        if task.result == _LARGE and not self._large:
            await self._check(task_id, answered)
        return task.result or {}

    async def _check(self, task_id: str, answered: list[str]) -> _tasks.TaskState | None:
        reply = (await self._request(_tasks.get, task_id)).model_dump(mode="json", by_alias=True)
        task = _tasks.TaskState.model_validate(self._masked(reply))
        if task.status_message:
            self._job.report(0, message=self._hide(task.status_message))
        asked = {
            key: each for key, each in (task.input_requests or {}).items() if key not in answered
        }
        is_same_pace = not task.poll_interval_ms or _seconds(task.poll_interval_ms) == self._every
        if (task.status == "working" and is_same_pace) or (
            task.status == "input_required" and not asked
        ):
            return None
        result = task.result and self._storable(task.result)
        return task.model_copy(update={"input_requests": asked, "result": result})

    async def _wait(self, task_id: str, answered: list[str], every: float) -> _tasks.TaskState:
        while not (task := await self._check(task_id, answered)):
            await asyncio.sleep(every)
        return task

    async def _update(self, task_id: str, answers: dict[str, Any]) -> None:
        await self._request(_tasks.update, task_id, answers)

    async def _cancel(self, reply: Reply) -> None:
        if reply.get("resultType") == "task":
            with suppress(_Forgotten):
                await self._request(_tasks.cancel, reply["taskId"])

    async def _request(self, request: Any, task_id: str, *args: Any) -> Any:
        try:
            answer = await self._connection.use(request, task_id, *args)
        except RequestFailed as error:
            if error.code != types.INVALID_PARAMS:
                raise
            self._connection.open_tasks.discard(task_id)
            raise _Forgotten(
                f"The MCP server has forgotten the task, or refuses it: {error}"
            ) from None
        if request is _tasks.cancel:
            self._connection.open_tasks.discard(task_id)
        return answer

    def _result(self, reply: Reply) -> Any:
        if reply == _LARGE:
            if not self._large:
                raise JobError("The tool has run, but an interruption lost its large result.")
            reply = self._large
        if reply.get("isError"):
            texts = [
                each["text"] for each in reply.get("content") or () if each.get("type") == "text"
            ]
            raise JobError(self._hide(" ".join(texts)) or "The MCP tool failed.")
        return mcp_content.result_of(mcp_content.without_base64(reply, self._files.file))


class _Forgotten(JobError):
    pass
