"""The router's first state, its list of a user's jobs, its page and its schemas."""

import pytest
from fastapi import FastAPI, Header, HTTPException
from support.serving import client_of, eventually, named_in_header, new_session, say
from support.talk import agent_with, finals, runner_of, sleeper, stored, texts

from adk_longrun import Harness, Job, Jobs, long_running
from adk_longrun.http import router
from adk_longrun.offline import Situation
from adk_longrun.testing import MockGemini, call


def app_with(runner=None, **options):
    app, harness = FastAPI(), Harness(runner or runner_of(agent_with(MockGemini())))
    app.include_router(router(harness, user=named_in_header, **options))
    return app


async def test_a_new_session_begins_with_the_apps_state_and_never_the_clients():
    def plan(x_plan: str = Header()):
        if x_plan == "expired":
            raise HTTPException(402, "Renew your plan.")
        return {"plan": x_plan}

    runner = runner_of(agent_with(MockGemini()))
    async with client_of(app_with(runner, state=plan)) as client:
        client.headers["x-plan"] = "free"
        refused = await client.post("/sessions", json={"state": {"plan": "gold"}})
        assert (refused.status_code, "state=" in refused.json()["detail"]) == (422, True)
        assert (await client.post("/sessions", json={"id": "mine"})).status_code == 422
        assert (await client.post("/sessions", headers={"x-plan": "expired"})).status_code == 402
        assert (await client.get("/sessions")).json() == []
        ids = [(await client.post("/sessions", json=body)).json()["id"] for body in (None, {})]
    for id in ids:
        found = await runner.session_service.get_session(app_name="app", user_id="u", session_id=id)
        assert found.state == {"plan": "free"}


async def test_a_users_open_jobs_are_listed_across_their_sessions_as_screened():
    @long_running(check_ins=None, restartable=True, name="hold")
    async def hold(label: str, job: Job):
        job.report(1, 4, "a secret")
        await job.receive()

    def reply(request):
        said = Situation.of(request).said
        return call("hold", label=said) if said else "ok"

    def hide(tool, args, tool_context, tool_response):
        return tool_response | {"message": "hidden"}

    runner = runner_of(agent_with(MockGemini(then=reply), hold, after_tool_callback=hide))
    async with client_of(app_with(runner)) as client:
        sessions = []
        for user, label in [("v", "theirs"), ("u", "first"), ("u", "ended"), ("u", "second")]:
            client.headers["x-user"] = user
            sessions.append(await new_session(client))
            await say(client, sessions[-1], label)

            async def has_started():
                return len(await Jobs().list(state="parked")) == len(sessions)

            await eventually(has_started)
        await Jobs().cancel((await client.get("/jobs")).json()[1]["job_id"])
        jobs = (await client.get("/jobs")).json()
        assert (await client.get("/jobs", headers={"x-user": ""})).status_code == 401
    assert [(job["args"]["label"], f"/sessions/{job['session_id']}") for job in jobs] == [
        ("first", sessions[1]),
        ("second", sessions[3]),
    ]
    assert {(job["progress"], job["message"]) for job in jobs} == {("25%", "hidden")}


@pytest.mark.parametrize(("page", "statuses"), [(False, (404, 404)), (True, (200, 401))])
async def test_the_page_is_served_only_if_asked_for_and_only_behind_the_sign_in(page, statuses):
    async with client_of(app_with(page=page)) as client:
        for path in ("/", "/longrun/static/app.js", "/longrun/site", "/longrun/conversations"):
            responses = [await client.get(path, headers={"x-user": user}) for user in ("u", "")]
            assert tuple(each.status_code for each in responses) == statuses
        for path in ("/operator/jobs", "/longrun/static/..%2F__init__.py"):
            assert (await client.get(path)).status_code == 404


async def test_with_the_page_a_result_gets_its_turn_while_its_chat_is_closed():
    model = MockGemini(call("work", seconds=0.3), "started", "done")
    runner = runner_of(agent_with(model, sleeper(), follow_seconds=0))
    await runner.run_debug("go", user_id="u", session_id="s", quiet=True)

    async def has_replied():
        return "done" in texts(await stored(runner))

    async with client_of(app_with(runner, page=True)) as client:
        await eventually(has_replied)
        [listed] = (await client.get("/longrun/conversations")).json()["conversations"]
    assert (listed["news"], len(finals(await stored(runner), "work"))) == ("done", 1)


def test_each_route_has_its_schemas():
    document = app_with(page=True).openapi()
    routes = {
        (method, path): route
        for path, methods in document["paths"].items()
        for method, route in methods.items()
    }
    assert len(routes) == 12
    for (method, path), route in routes.items():
        [success] = [each for status, each in route["responses"].items() if status[0] == "2"]
        assert method == "delete" or all(each["schema"] for each in success["content"].values())
        assert "4XX" in route["responses"]
        assert ("requestBody" in route) == (method == "post" and not path.endswith("cancel"))
    message = routes["post", "/sessions/{session_id}/messages"]["requestBody"]["content"]
    assert message["application/json"]["schema"]["properties"].keys() == {"text", "newMessage"}
    assert "$defs" not in str(document)
    assert "session_id" in document["components"]["schemas"]["OpenJob"]["required"]
