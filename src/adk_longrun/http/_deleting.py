"""Deletes a session, with all that is kept or still running for it."""

from .. import _runtime
from .._agents.harness.task import SessionTask


async def delete(task: SessionTask) -> None:
    engine, runner, scope = await _runtime.get(), task.setup.runner, task.scope
    ids = {"app_name": scope.app, "user_id": scope.user, "session_id": scope.session}
    # The store comes first, so that nothing is deleted while the jobs could not be cancelled.
    await engine.sessions.owed.erase(*scope)
    await runner.session_service.delete_session(**ids)
    await engine.abandon_conversation(scope)
    await task.stream.catch_up()
    if artifacts := runner.artifact_service:
        for name in await artifacts.list_artifact_keys(**ids):
            if not name.startswith("user:"):  # The user's other sessions share those.
                await artifacts.delete_artifact(**ids, filename=name)
