"""A result arrives whole: its pictures and files, and the end of a long text."""

import asyncio
import base64
import io
import json
import re
import tracemalloc
from contextlib import aclosing

import pydantic
import pytest
from google.adk.agents import Agent
from google.genai import types
from PIL import ExifTags, Image
from support.serving import app_of, client_of, eventually, new_session, say
from support.story import Story, assert_only_grows, sent
from support.talk import Talk, agent_with, finals, on_job, responses, runner_of

from adk_longrun import Harness, Job, JobError, long_running
from adk_longrun._delivery.prompt.pictures import _for_a_model
from adk_longrun.testing import MockGemini, call, virtual_time

CARD = "4111-1111"


def image(size=(40, 30), kind="PNG"):
    Image.new("RGB", size, "red").save(data := io.BytesIO(), kind)
    return data.getvalue()


PNG = image()
PART = types.Part.from_bytes(data=PNG, mime_type="image/png")


class Chart(pydantic.BaseModel):
    title: str
    png: bytes


def returning(value, **options):
    @long_running(check_ins=None, **options)
    async def make():
        await asyncio.sleep(1)
        return value

    return make


async def artifact(story, name):
    part = await story.runner.artifact_service.load_artifact(
        app_name="app", **story.ids, filename=name
    )
    return part.inline_data.data


def pictures(request):
    return [
        part.inline_data for each in request.contents for part in each.parts if part.inline_data
    ]


@pytest.mark.parametrize(
    ("value", "where"),
    [
        (PART, lambda result: result),
        (PNG, lambda result: result),
        ({"rows": 3, "charts": [PART]}, lambda result: result["charts"][0]),
        (types.UserContent(["Sales", PART]), lambda result: result[0] == "Sales" and result[1]),
        (Chart(title="Sales", png=PNG), lambda result: result["png"]),
    ],
    ids=["part", "bytes", "nested", "content", "model"],
)
@virtual_time
async def test_a_picture_becomes_an_artifact_and_reaches_the_model_as_one(way, value, where):
    with MockGemini(call("make"), "started", "done", "bye") as model:
        async with Story(way, model, returning(value)) as story:
            [final] = finals(await story.finish("go"), "make")
            await story.finish("thanks")
    assert await artifact(story, where(final["result"])["artifact"]) == PNG
    assert [(each.mime_type, each.data) for each in pictures(model.requests[2])] == [
        ("image/png", PNG)
    ]
    assert base64.b64encode(PNG).decode()[:20] not in json.dumps(model.responses())
    assert_only_grows(model.requests)


@virtual_time
async def test_a_quick_jobs_picture_costs_no_further_turn(way):
    with MockGemini(call("make"), "done") as model:
        async with Story(way, model, returning(PART, inline_seconds=5)) as story:
            await story.finish("go")
    assert (len(pictures(model.requests[-1])), model.responses()[0]["status"]) == (1, "done")


@pytest.mark.parametrize(
    ("data", "kind", "shown"),
    [
        (image((5000, 100)), "image/png", (1568, 31)),
        (image(kind="GIF"), "image/gif", (40, 30)),
        (PNG[:60], "image/png", None),
        (b"<svg/>", "image/svg+xml", None),
        (b"%PDF-1.7", "application/pdf", None),
    ],
    ids=["large", "gif", "cut short", "svg", "pdf"],
)
@virtual_time
async def test_the_model_gets_only_a_picture_that_every_provider_takes(data, kind, shown):
    model = MockGemini(call("make"), then="ok")
    story = Story("following", model, returning(types.Part.from_bytes(data=data, mime_type=kind)))
    [final] = finals(await story.finish("go"), "make")
    seen = [
        (each.mime_type, Image.open(io.BytesIO(each.data)).size)
        for each in pictures(model.requests[-1])
    ]
    assert seen == ([("image/jpeg", shown)] if shown else [])
    assert await artifact(story, final["result"]["artifact"]) == data


@pytest.mark.parametrize(("mode", "grey", "white"), [("I;16", 30000, 60000), ("F", 0.5, 1.0)])
def test_a_deep_picture_keeps_its_shades(mode, grey, white):
    deep = Image.new(mode, (64, 64), grey)
    deep.putpixel((63, 63), white)
    deep.save(data := io.BytesIO(), "TIFF")
    seen = Image.open(io.BytesIO(_for_a_model(data.getvalue(), 500_000).inline_data.data))
    assert seen.getpixel((0, 0)) == pytest.approx((127, 127, 127), abs=3)


def test_a_photo_that_is_made_smaller_stays_upright():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (3136, 200)).save(data := io.BytesIO(), "JPEG", exif=exif)
    seen = Image.open(io.BytesIO(_for_a_model(data.getvalue(), 500_000).inline_data.data))
    assert seen.size == (100, 1568)


@pytest.mark.parametrize("how", ["from the result", "from the artifacts"])
@virtual_time
async def test_a_picture_that_a_callback_removes_does_not_reach_the_model(way, how):
    def hide(tool, args, tool_context, tool_response):
        if how == "from the result":
            return tool_response | {"result": "hidden"}
        return tool_context.actions.artifact_delta.clear()

    model = MockGemini(call("make"), then="ok")
    async with Story(way, model, returning(PART), after_tool_callback=hide) as story:
        await story.finish("go")
    assert pictures(model.requests[-1]) == []


@virtual_time
async def test_an_unread_picture_comes_back_if_a_filter_drops_its_turn(way):
    def forget(callback_context, llm_request):
        del llm_request.contents[1:]

    model = MockGemini(call("make"), then="ok")
    async with Story(way, model, returning(PART), before_model_callback=forget) as story:
        await story.finish("go")
    assert [each.data for each in pictures(model.requests[-1])] == [PNG]


REPORT = "".join(f"Line {n} of the report.\n" for n in range(4200)) + "In short: buy."


@pytest.mark.parametrize("inline_seconds", [0, 5])
@virtual_time
async def test_a_long_result_keeps_both_ends_and_the_whole_is_an_artifact(way, inline_seconds):
    model = MockGemini(call("make"), then="ok")
    async with Story(way, model, returning(REPORT, inline_seconds=inline_seconds)) as story:
        [final] = finals(await story.finish("go"), "make")
    shown = model.responses()[0]["result"]
    assert (shown[:7], shown[-14:], len(REPORT) > 100_000) == ("Line 0 ", "In short: buy.", True)
    assert 15_900 < len(json.dumps(shown)) <= 16_000
    assert await artifact(story, final["files"][0]["artifact"]) == REPORT.encode()


@pytest.mark.parametrize("depth", [22, 100, 200])
@virtual_time
async def test_a_deeply_nested_result_is_whole_in_the_response_or_else_in_its_artifact(way, depth):
    nested = "leaf"
    for _ in range(depth):
        nested = {"child": nested}
    async with Story(way, MockGemini(call("make"), then="ok"), returning(nested)) as story:
        [final] = finals(await story.finish("go"), "make")
    if depth <= 100:
        assert (final["result"], "truncated" in final) == (nested, False)
    else:
        assert json.loads(await artifact(story, final["files"][0]["artifact"])) == nested


@virtual_time
async def test_check_job_reads_on_and_callbacks_screen_all_of_a_long_result(way):
    def mask(tool, args, tool_context, tool_response):
        for row in tool_response.get("result", ()) if tool.name == "make" else ():
            if isinstance(row, dict):
                row["card"] = row["card"][-4:]

    def read_on(request):
        offset = model.responses()[-1].get(
            "next_offset", 0 if len(model.responses()) == 1 else None
        )
        return "read" if offset is None else on_job("check_job", offset=offset)(request)

    rows = [{"n": n, "card": CARD} for n in range(2000)]
    model = MockGemini(call("make"), "started", then=read_on)
    async with Story(way, model, returning(rows), after_tool_callback=mask) as story:
        events = await story.finish("go")
    masked = [row | {"card": "1111"} for row in rows]
    assert json.loads("".join(each["result"] for each in responses(events, "check_job"))) == masked
    assert (
        json.loads(await artifact(story, finals(events, "make")[0]["files"][0]["artifact"]))
        == masked
    )
    assert CARD not in "".join(sent(model.requests[-1]))


@pytest.mark.parametrize("is_dropped", [False, True])
async def test_a_large_file_is_downloaded_in_flat_memory_unless_a_callback_drops_it(
    tmp_path, is_dropped
):
    @long_running(check_ins=None)
    def make(job: Job):
        with (tmp_path / "big.bin").open("wb") as file:
            file.truncate(60 << 20)
        job.attach("big.bin")

    def drop(tool, args, tool_context, tool_response):
        seen.extend(tool_response.get("files", ()))
        return tool_response | {"files": []} if is_dropped else None

    seen, model = [], MockGemini(call("make"), then="ok")
    harness = Harness(runner_of(agent_with(model, make, after_tool_callback=drop)))
    async with client_of(app_of(harness)) as client:
        session, size = await new_session(client), 0
        await say(client, session, "go")
        await eventually(lambda: seen and len(model.requests) == 3)
        url = f"{session}/jobs/{model.responses()[0]['job_id']}/files/{seen[0]['download']}"
        assert (await client.get(url, headers={"x-user": "other"})).status_code == 404
        tracemalloc.start()
        try:
            async with client.stream("GET", url) as response:
                async for piece in response.aiter_bytes():
                    size += len(piece) * response.is_success
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert (response.status_code, size) == ((404, 0) if is_dropped else (200, 60 << 20))
    assert peak < 20 << 20


SECRET = "the-vault-code"
#: Wherever it is cut to fit, one marker goes and some of the secret stays.
MARKED = f"Public. <<{f'{SECRET} ' * 3000}>> Also public."


def hide_marked(tool, args, tool_context, tool_response):
    return json.loads(re.sub("<<.*?>>", "[hidden]", json.dumps(tool_response)))


def telling_a_secret(where, **options):
    @long_running(check_ins=None, **options)
    async def make(job: Job):
        await asyncio.sleep(1)
        if where == "result":
            return MARKED
        if where == "log":
            job.log("\n".join(["Public. <<", *[f"{SECRET} " * 10] * 30, ">> Also public."]))
        raise JobError(
            MARKED if where == "error" else "No.", MARKED if where == "details" else None
        )

    return make


each_long_text = pytest.mark.parametrize("where", ["result", "details", "log", "error"])


@each_long_text
@pytest.mark.parametrize("reader", ["check_job", "cancel_job", "nudge_job", "wait", "inline"])
@virtual_time
async def test_a_tool_shows_a_long_text_only_once_the_callbacks_have_had_all_of_it(reader, where):
    steps = {
        "wait": [call("wait", seconds=5)],
        "inline": [],
        "nudge_job": [call("pause"), on_job(reader, message="Go on.")],
    }.get(reader, [call("pause"), on_job(reader)])

    async def pause():
        await asyncio.sleep(5)

    make = telling_a_secret(where, inline_seconds=5 if reader == "inline" else 0)
    with MockGemini(call("make"), *steps, call("list_jobs"), "ok") as model:
        agent = agent_with(model, make, kind=Agent, tools=[pause], after_tool_callback=hide_marked)
        events = await Talk(agent).say("go")
    [shown] = responses(events, "make" if reader == "inline" else reader)
    assert shown.get("ended", [shown])[0][where] == "Public. [hidden] Also public."
    assert SECRET not in "".join(sent(model.requests[-1]))


@each_long_text
@virtual_time
async def test_an_update_shows_a_long_text_only_once_the_callbacks_have_had_all_of_it(way, where):
    model = MockGemini(call("make"), then="ok")
    async with Story(way, model, telling_a_secret(where), after_tool_callback=hide_marked) as story:
        [final] = finals(await story.finish("go"), "make")
    assert final[where] == "Public. [hidden] Also public."


@each_long_text
@virtual_time
async def test_a_front_end_gets_a_long_text_only_once_the_callbacks_have_had_all_of_it(where):
    """The model is busy when the job ends, so no screened update is in the session yet."""
    model = MockGemini(call("make"), then=lambda _: asyncio.sleep(60, "ok"))
    make = telling_a_secret(where)
    async with Story("pushed", model, make, after_tool_callback=hide_marked) as story:
        sending = asyncio.create_task(story.say("go"))
        async with aclosing(story.chat.events()) as items:
            async for item in items:
                assert SECRET not in f"{item} {story.chat.jobs()}"
                if isinstance(item, dict) and item["status"] != "in-progress":
                    break
        assert not sending.done()
        await sending
    assert item[where] == "Public. [hidden] Also public."


@each_long_text
@virtual_time
async def test_a_long_text_that_no_callback_shortens_is_still_cut_to_fit(where):
    steps = [call("make"), call("wait", seconds=5), on_job("check_job"), "ok"]
    events = await Talk(agent_with(MockGemini(*steps), telling_a_secret(where))).say("go")
    [waited], [checked] = responses(events, "wait"), responses(events, "check_job")
    limit = {"log": 2005, "error": 1030}.get(where, 16_000)
    for shown in (waited["ended"][0], checked, *finals(events, "make")):
        assert 0.9 * limit < len(shown[where]) <= limit
