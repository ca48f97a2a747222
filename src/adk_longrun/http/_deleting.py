"""Deletes a session, with all that is kept or still running for it."""

from .. import _engine
from .._harness.session_task import SessionTask


async def delete(task: SessionTask) -> None:
    engine = await _engine.get()
    runner = task.harness.runner
    scope = task.scope
    ids = {"app_name": scope.app, "user_id": scope.user, "session_id": scope.session}
    # The store comes first, so that nothing is deleted while the jobs could not be cancelled.
    await engine.sessions.owed.erase(*scope)
    await runner.session_service.delete_session(**ids)
    await engine.abandon_conversation(scope)
    await task.stream.catch_up()
    artifacts = runner.artifact_service
    if artifacts:
        for name in await artifacts.list_artifact_keys(**ids):
            if not name.startswith("user:"):  # The user's other sessions share `user:` artifacts.
                await artifacts.delete_artifact(**ids, filename=name)
