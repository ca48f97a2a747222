"""`adk-longrun serve` with the sample agents and a parrot, and a Chromium to look at it."""

import re
import shutil
from contextlib import chdir

from playwright.sync_api import expect

from .postgres import free_port
from .processes import ROOT

TOKEN = "a-long-enough-test-token"
GRAPH = """
from google.adk.workflow import Workflow
from adk_longrun import Job, long_running

@long_running(restartable=True)
async def linger(job: Job):
    await job.receive()

root_agent = Workflow(name="chain", edges=[("START", linger)])
"""


class Server:
    def __init__(self, processes):
        self.processes, self.folder, self.port = processes, processes.folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        agents = self.folder / "agents"
        shutil.copytree(
            ROOT / "agents/export_agent",
            agents / "export_agent",
            ignore=shutil.ignore_patterns(".adk"),
        )
        (agents / "parrot").mkdir()
        shutil.copy(ROOT / "tests/support/page_agent.py", agents / "parrot/agent.py")
        (agents / "chain").mkdir()
        (agents / "chain/agent.py").write_text(GRAPH)

    def start(self):
        settings = {
            "LONGRUN_DATABASE_URL": str(self.folder / "longrun.db"),
            "LONGRUN_SERVE_TOKEN": TOKEN,
            "EXPORT_ROWS_PER_SECOND": "0",
        }
        command = ["adk-longrun", "serve", "agents", "--port", self.port]
        with chdir(self.folder):
            self.process = self.processes.start(*command, **settings).shows("Serving")


class Site:
    """One test's tabs. Tests share the server, so each words its jobs in its own way."""

    def __init__(self, server, context):
        self.server, self.context, self.requests, self.errors = server, context, [], []
        context.set_default_timeout(60_000)
        context.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort())
        context.on("request", lambda request: self.requests.append(request.url))
        context.on("weberror", lambda error: self.errors.append(str(error.error)))
        assert context.request.post(f"{server.url}/sign-in", data={"token": TOKEN}).ok

    def tab(self, view="chat/parrot"):
        page = self.context.new_page()
        page.goto(view if view.startswith("http") else f"{self.server.url}/#/{view}")
        return page

    def chat(self, text):
        say(page := self.tab(), text)
        expect(page.locator("#log .user")).to_have_text(text)
        return page

    def jobs(self, words):
        found = self.context.request.get(
            f"{self.server.url}/operator/jobs", params={"words": words}
        )
        return found.json()["jobs"]

    def release(self, name):
        """Lets the parrot's job or reply with this text go on."""
        (self.server.folder / name).touch()


def box(page):
    return page.get_by_label("Message", exact=True)


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def card(page, name):
    return page.get_by_role("article", name=name)


def listed(page, title):
    return page.locator("#conversations li").filter(has_text=title)


def say(page, text):
    box(page).fill(text)
    page.keyboard.press("Enter")


def shows(page, text):
    expect(page.locator("#log .bubble").get_by_text(text).first).to_be_visible()


def bubbles(page):
    expect(page.locator(".markdown:not(.rendered), .unsent")).to_have_count(0)
    return page.locator(".bubble").all_inner_texts()
