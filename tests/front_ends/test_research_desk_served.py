"""samples/research_desk.py on PostgreSQL, with workers that are killed, in a real Chromium."""

import re
import sys
from pathlib import Path

from playwright.sync_api import expect
from support.page import button, card, listed, shows
from support.postgres import free_port
from support.processes import ROOT

expect.set_options(timeout=60_000)

#: The sample, with a service that never answers for one kind of work, so a kill lands inside it.
WORKER = """
import asyncio, os
import research_desk
from research_desk import app

async def slow_service(work, topic):
    print("service:", work)
    if work == os.environ["STUCK_AT"]:
        await asyncio.Event().wait()

research_desk.slow_service = slow_service
"""


def test_a_kill_in_each_step_runs_no_finished_step_again(
    browser, postgres, processes, short_timing
):
    port = free_port()
    settings = {
        "DATABASE_URL": postgres.url.replace("://", "+psycopg://"),
        "PYTHONPATH": str(ROOT / "samples"),
    }
    server = processes.start(
        sys.executable, ROOT / "samples/research_desk.py", PORT=str(port), **settings
    ).shows("Uvicorn running")
    Path("stuck.py").write_text(WORKER)
    workers = []

    def replace_worker(stuck_at):
        if workers:
            workers[-1].kill()
            workers[-1].wait()
        command = ["adk-longrun", "worker", "stuck.py"]
        workers.append(processes.start(*command, STUCK_AT=stuck_at, **settings))
        return workers[-1].shows("is ready")

    def sign_in(person):
        page = browser.new_page()
        page.goto(f"http://127.0.0.1:{port}/")
        page.get_by_label("Access code").fill(re.search(rf"{person}:\S+", server.output)[0])
        button(page, "Sign in").click()
        return page

    analyst = sign_in("acme-analyst")
    analyst.get_by_label("Topic").fill("tin")
    button(analyst, "Start").click()
    research = card(analyst, "Research")

    replace_worker("Searching").shows("service: Searching")
    expect(research).to_contain_text("Step 1 of 3: searcher is calling search.")
    expect(listed(analyst, "tin")).to_be_visible()

    replace_worker("nothing")
    expect(research.locator(".badge")).to_have_text("Waiting for staff")

    worker = replace_worker("Typesetting")
    manager = sign_in("acme-manager")
    manager.get_by_role("link", name="Inbox").click()
    button(manager, "Approve").click()
    worker.shows("service: Typesetting")
    expect(research).to_contain_text("Step 3 of 3: writer is calling make_report.")
    expect(research).to_contain_text("buyer calls buy_data.")

    replace_worker("nothing")
    shows(analyst, "The report on tin is ready.")
    with analyst.expect_download() as download:
        analyst.get_by_role("link", name="report.md").first.click()
    assert "Bought five years of prices for tin." in download.value.path().read_text()

    # The model is told of each call that was cut off, and chooses to make it again.
    assert [re.findall(r"service: (.*)", each.output) for each in workers] == [
        ["Searching"],
        ["Searching"],
        ["Buying data", "Typesetting"],
        ["Typesetting"],
    ]
    assert "Traceback" not in server.output
