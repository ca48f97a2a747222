"""Three stock agents, converted by their classes and tool lists alone, in each front end."""

import asyncio
import functools
import re
import runpy
from concurrent.futures import ThreadPoolExecutor

import pytest
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from playwright.sync_api import expect
from support import page as chat_page
from support.postgres import free_port
from support.processes import ROOT
from support.talk import Talk, texts

SOURCES = ROOT / "tests/support/stock_agents"
CHANGES = {
    "copy_desk": {
        "critic = Agent(": "critic = JobAgent(",
        "tools=[check_facts]": "tools=[background(check_facts)]",
    },
    "analyst": {
        "root_agent = Agent(": "root_agent = JobAgent(",
        "tools=[AgentTool(database)]": "tools=[background(AgentTool(database))]",
    },
    "travel_desk": {
        "root_agent = Agent(": "root_agent = JobAgent(",
        "tools=[find_fare]": "tools=[background(find_fare)]",
    },
}
#: Each message, and the last reply to it.
DIALOGUES = {
    "copy_desk": [("Announce the opening.", "Published.")],
    "analyst": [
        ("Sales in 2024?", "Sales were 24 million."),
        ("Sales in 2025?", "Sales were 25 million."),
    ],
    "travel_desk": [
        ("A flight to Lisbon", "It costs 60 euros."),
        ("A flight to Lisbon", "It costs 60 euros."),
        ("Use card 4111", "Never send me a card's number."),
    ],
}
EACH_AGENT = pytest.mark.parametrize("name", DIALOGUES)

expect.set_options(timeout=90_000)


def run(work):
    """Playwright has this thread's event loop."""
    with ThreadPoolExecutor() as pool:
        return pool.submit(asyncio.run, work).result()


@functools.cache
def state_on_stock_adk(name):
    async def play():
        module = runpy.run_path(SOURCES / f"{name}.py")
        plugins = module["app"].plugins if "app" in module else []
        talk = Talk(module["root_agent"], plugins=plugins)
        for message, reply in DIALOGUES[name]:
            assert texts(await talk.say(message))[-1] == reply
        return (await talk.runner.session_service.get_session(app_name="app", **talk.ids)).state

    return run(play())


def stored_state(folder, name):
    service = SqliteSessionService(str(folder / "agents" / name / ".adk/session.db"))
    [session] = run(service.list_sessions(app_name=name)).sessions
    session.state.pop("__session_metadata__", None)  # `adk web` keeps its title there.
    return session.state


@pytest.fixture
def page(browser, processes, request):
    with browser.new_context(viewport={"width": 1300, "height": 1000}) as context:
        context.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort())
        yield (opened := context.new_page())
        opened.screenshot(path=ROOT / "screenshots" / f"{request.node.name}.png")


def serve(processes, name, *command, ready):
    source = (SOURCES / f"{name}.py").read_text()
    for before, after in CHANGES[name].items():
        assert source.count(before) == 1
        source = source.replace(before, after)
    source = source.replace("from adk_", "from adk_longrun import JobAgent, background\nfrom adk_")
    (folder := processes.folder / "agents" / name).mkdir(parents=True)
    (folder / "agent.py").write_text(source)
    port = free_port()
    processes.start(*command, "--port", port, LONGRUN_SERVE_TOKEN=chat_page.TOKEN).shows(ready)
    return f"http://127.0.0.1:{port}"


def open_the_page(page, processes, name):
    url = serve(processes, name, "adk-longrun", "serve", "agents", ready="Serving")
    assert page.request.post(f"{url}/sign-in", data={"token": chat_page.TOKEN}).ok
    page.goto(f"{url}/#/chat/{name}")


def converse(name, box, log):
    for number, (message, reply) in enumerate(DIALOGUES[name], start=1):
        box.fill(message)
        box.press("Enter")
        times = [each for _, each in DIALOGUES[name][:number]].count(reply)
        expect(log.get_by_text(reply, exact=True)).to_have_count(times)


@EACH_AGENT
def test_in_adk_web_the_state_ends_as_it_did(page, processes, name):
    url = serve(processes, name, "adk", "web", "agents", "--no-reload", ready="Uvicorn running")
    page.goto(f"{url}/dev-ui/?app={name}")
    page.get_by_role("button", name="No Thanks").click()
    converse(name, page.get_by_placeholder("Type a message..."), page.locator("app-chat-panel"))
    assert stored_state(processes.folder, name) == state_on_stock_adk(name)


@EACH_AGENT
def test_on_the_page_the_state_ends_as_it_did(page, processes, name):
    open_the_page(page, processes, name)
    converse(name, chat_page.box(page), page.locator("#log .bubble"))
    expect(page.get_by_role("article").first).to_be_visible()
    assert stored_state(processes.folder, name) == state_on_stock_adk(name)


def test_the_chat_goes_on_while_an_inner_agents_tool_blocks(page, processes):
    (lock := processes.folder / "locked").touch()
    open_the_page(page, processes, "analyst")
    chat_page.say(page, "Sales in 2024?")
    chat_page.shows(page, "I am looking it up.")
    chat_page.say(page, "Hello?")
    chat_page.shows(page, "I am here.")
    lock.unlink()
    chat_page.shows(page, "Sales were 24 million.")
