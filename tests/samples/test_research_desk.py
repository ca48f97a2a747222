"""samples/research_desk.py in this process, in virtual time."""

import asyncio
import datetime
import importlib
import re
import sys
from contextlib import asynccontextmanager

import httpx
import pytest
from google.adk.sessions import InMemorySessionService
from support.jobs import reaches
from support.talk import texts

from adk_longrun import Jobs
from adk_longrun.offline import OfflineModel
from adk_longrun.testing import virtual_time

NOON = datetime.datetime(2030, 1, 1, 12, tzinfo=datetime.UTC)
BERLIN = {"at": "08:30", "timezone": "Europe/Berlin"}


@pytest.fixture
def desk(monkeypatch):
    monkeypatch.delenv("DATABASE_URL", raising=False)
    monkeypatch.setattr(
        "google.adk.sessions.DatabaseSessionService", lambda url: InMemorySessionService()
    )
    yield importlib.import_module("research_desk")
    del sys.modules["research_desk"]


def visitor(desk):
    return httpx.AsyncClient(transport=httpx.ASGITransport(desk.web), base_url="http://desk")


@asynccontextmanager
async def signed_in(desk, *people):
    async with desk.harness:
        clients = [visitor(desk) for _ in people]
        for client, person in zip(clients, people, strict=True):
            await client.post("/sign-in", data={"code": desk.new_code(desk.PEOPLE[person])})
        yield clients


async def ask_for_research(client, topic):
    assert (await client.post("/research", data={"topic": topic})).status_code == 303
    return await reaches((await Jobs().list(function="research"))[-1]["job_id"], "pending")


async def events_of(desk, user, session):
    sessions = desk.runner.session_service
    ids = {"app_name": "research_desk", "user_id": user, "session_id": session}
    return (await sessions.get_session(**ids)).events


@pytest.mark.parametrize(
    ("answer", "reported"), [("yes", "Bought five years"), ("no", "buy_data did not run")]
)
@virtual_time
async def test_only_the_tenants_manager_decides_on_a_purchase(desk, answer, reported):
    people = ["acme-analyst", "acme-manager", "globex-manager"]
    async with signed_in(desk, *people) as (analyst, manager, outsider):
        job = await ask_for_research(analyst, "<b>tin</b>")
        route = f"/inbox/{job['job_id']}"
        chat = f"/chat/sessions/{job['session']}"
        given = {"answer": answer, "question_id": job["question_id"]}

        assert "Nothing is waiting" in (await outsider.get("/inbox")).text
        assert (await outsider.post(route, data=given)).status_code == 404
        assert (await analyst.post(route, data=given)).status_code == 403
        own_answer = await analyst.post(f"{chat}/jobs/{job['job_id']}/resolve", json=given)
        assert "Only an operator" in own_answer.text
        forged = await manager.post(route, data=given, headers={"Sec-Fetch-Site": "cross-site"})
        assert forged.status_code == 403

        assert "&lt;b&gt;tin&lt;/b&gt;" in (await manager.get("/inbox")).text
        assert (await manager.post(route, data=given)).status_code == 303
        done = await reaches(job["job_id"], "done")
        await asyncio.sleep(5)
        assert reported in (await analyst.get(f"{chat}/files/report.md")).text
        assert (await outsider.get(f"{chat}/files/report.md")).status_code == 404
    assert [step["who"] for step in done["steps"] if "who" in step] == ["acme-manager"]


@virtual_time
async def test_a_forged_or_expired_code_signs_nobody_in(desk):
    code = desk.new_code(desk.PEOPLE["acme-analyst"])
    expired = f"acme-analyst:1:{desk.signature('acme-analyst:1')}"
    async with desk.harness, visitor(desk) as client:
        for wrong in (code.replace("analyst", "manager"), expired, "é"):
            assert (await client.post("/sign-in", data={"code": wrong})).status_code == 401
        for route in ("/", "/inbox", "/settings", "/chat/", "/chat/sessions"):
            assert (await client.get(route)).headers["Location"] == "/sign-in"


@virtual_time(start=NOON)
async def test_a_user_has_one_digest_and_a_mistake_leaves_it(desk):
    async def next_firings():
        return [job["next_firing"] for job in await Jobs().list(0)]

    async with signed_in(desk, "acme-analyst") as [analyst]:
        for given in ({"at": "07:00", "timezone": "UTC"}, BERLIN, BERLIN):
            assert (await analyst.post("/settings/digest", data=given)).status_code == 303
        mistake = await analyst.post("/settings/digest", data=BERLIN | {"timezone": "Atlantis"})
        assert mistake.status_code == 400
        assert await next_firings() == ["2030-01-02T08:30:00+01:00"]
        assert "08:30:00 Europe/Berlin" in (await analyst.get("/settings")).text
        await analyst.post("/settings/no-digest")
        assert await next_firings() == []


@virtual_time(start=NOON)
async def test_the_digest_comes_each_day_and_its_prompts_stay_small(desk, monkeypatch):
    sizes = []
    generate = OfflineModel.generate_content_async

    def measured(self, llm_request, stream=False):
        if "recent_research" in llm_request.tools_dict:
            sizes.append(len(str(llm_request.contents)))
        return generate(self, llm_request, stream)

    monkeypatch.setattr(OfflineModel, "generate_content_async", measured)
    async with signed_in(desk, "acme-analyst", "globex-analyst") as (analyst, outsider):
        for client, topic in ((analyst, "tin"), (outsider, "zinc")):
            await Jobs().cancel((await ask_for_research(client, topic))["job_id"])
        await analyst.post("/settings/digest", data=BERLIN)
        await asyncio.sleep(22 * desk.DAY_SECONDS)
        events = await events_of(desk, "acme-analyst", "digest")

    digests = re.findall(r"recent_research gives:\s*(.*)", "\n".join(texts(events)))
    assert digests == ["tin (cancelled)", *["none"] * 21]
    assert max(sizes[-20:]) < 1.5 * max(sizes[:20])
    summaries = {
        str(each.actions.compaction.compacted_content.parts[0].text)
        for each in events
        if each.actions.compaction
    }
    assert summaries == {
        "Earlier turns are left out here, since offline rules cannot summarise them."
    }
