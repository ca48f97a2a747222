"""The client's side of MCP's Tasks extension, which the SDK leaves to its users."""

from collections.abc import Sequence
from typing import Any, Literal

from mcp import Client, types
from mcp.client.extension import ClaimContext, ClientExtension, ResultClaim

_REQUEST_SECONDS = 30


class Task(types.Result):
    task_id: str
    status: str
    status_message: str | None = None
    poll_interval_ms: float | None = None


class NewTask(Task):
    result_type: Literal["task"]


class TaskState(Task):
    result: dict[str, Any] | None = None
    error: dict[str, Any] | None = None
    input_requests: dict[str, Any] | None = None


class _Params(types.RequestParams):
    task_id: str
    input_responses: dict[str, Any] | None = None


class _Request(types.Request[_Params, str]):
    name_param = "taskId"  # Over HTTP, the server routes by it.


class Tasks(ClientExtension):
    """Declaring it lets the server answer a call with a task."""

    identifier = "io.modelcontextprotocol/tasks"

    def claims(self) -> Sequence[ResultClaim[Any]]:
        return [ResultClaim(result_type="task", model=NewTask, resolve=_left_to_the_job)]


async def _left_to_the_job(task: NewTask, context: ClaimContext) -> types.CallToolResult:
    raise RuntimeError("Call the tool with allow_claimed=True, and follow its task in a job.")


async def get(client: Client, task_id: str) -> TaskState:
    request = _Request(method="tasks/get", params=_Params(task_id=task_id))
    return await client.session.send_request(request, TaskState, _REQUEST_SECONDS)


async def update(client: Client, task_id: str, answers: dict[str, Any]) -> None:
    params = _Params(task_id=task_id, input_responses=answers)
    request = _Request(method="tasks/update", params=params)
    await client.session.send_request(request, types.Result, _REQUEST_SECONDS)


async def cancel(client: Client, task_id: str) -> None:
    request = _Request(method="tasks/cancel", params=_Params(task_id=task_id))
    await client.session.send_request(request, types.Result, _REQUEST_SECONDS)
