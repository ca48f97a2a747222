"""Stock `adk web` in a real Chromium. Each test leaves a picture in screenshots/."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from support.builds import configure_release, steps_run
from support.postgres import free_port
from support.processes import ROOT, need

expect.set_options(timeout=90_000)


class Web:
    def __init__(self, page, processes):
        self.page, self.processes, self.url = page, processes, f"http://127.0.0.1:{free_port()}"
        page.set_default_timeout(60_000)
        page.route(re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda route: route.abort())

    def serve(self, **settings):
        port = self.url.rpartition(":")[2]
        command = ["adk", "web", self.processes.agents(), "--port", port, "--no-reload"]
        self.server = self.processes.start(*command, **settings).shows("Uvicorn running")

    def open(self, agent, **settings):
        self.agent = agent
        self.serve(**settings)
        self.page.goto(f"{self.url}/dev-ui/?app={agent}")
        self.page.get_by_role("button", name="No Thanks").click()

    def say(self, text):
        self.page.get_by_placeholder("Type a message...").fill(text)
        self.page.keyboard.press("Enter")

    def shows(self, text):
        expect(self.page.locator("app-chat-panel").get_by_text(text).first).to_be_visible()

    def is_idle(self):
        expect(self.page.get_by_placeholder("Type a message...")).to_be_enabled()
        assert "StaleSessionError" not in self.server.output

    def send_another_response(self, tool, response):
        chip = self.page.locator(".function-response-chip-container", has_text=tool).last
        chip.hover()
        chip.locator("button", has_text="more_vert").click()
        self.page.get_by_role("menuitem", name="Send another response").click()
        dialog = self.page.get_by_role("dialog")
        dialog.get_by_role("textbox").fill(json.dumps(response))
        self.page.wait_for_timeout(2000)  # The editor passes its text on only after a pause.
        dialog.get_by_role("button", name=re.compile("Save|Send")).click()

    def stored_statuses(self):
        sessions = f"{self.url}/apps/{self.agent}/users/user/sessions"
        [listed] = self.page.request.get(sessions).json()
        events = self.page.request.get(f"{sessions}/{listed['id']}").json()["events"]
        parts = [part for event in events for part in event.get("content", {}).get("parts", [])]
        answers = [part["functionResponse"] for part in parts if "functionResponse" in part]
        return [each["response"].get("status") for each in answers if each["name"] == "export_data"]


@pytest.fixture
def web(processes, request):
    chromium = need(os.environ.get("CHROMIUM", "chromium"))
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 1300, "height": 1000})
        yield Web(page, processes)
        page.screenshot(path=ROOT / "screenshots" / f"{request.node.name}.png")
        browser.close()


@pytest.mark.parametrize("streaming", [False, True])
def test_progress_and_the_result_appear_with_no_reload_and_the_file_downloads(web, streaming):
    web.open("export_agent")
    if streaming:
        web.page.get_by_role("button", name="More options").click()
        web.page.get_by_role("menuitem", name="Streaming").click()
        web.page.locator(".cdk-overlay-backdrop").click()
    with web.page.expect_request("**/run_sse") as sent:
        web.say("Export my data to CSV")
    assert sent.value.post_data_json["streaming"] is streaming
    web.shows("The CSV export is at 50%.")
    web.shows("The CSV export is done: 28,")
    chips = web.page.locator(".function-response-chip-container", has_text="export_data")
    expect(chips).to_have_count(len(web.stored_statuses()))
    assert "job_update" not in web.page.content()
    web.page.get_by_role("tab", name="Artifacts").click()
    with web.page.expect_download() as download:
        web.page.get_by_role("tabpanel").locator("button", has_text="download").click()
    [exported] = Path("exports").iterdir()
    assert Path(download.value.path()).read_bytes() == exported.read_bytes()


def test_a_callback_masks_a_result_and_what_check_job_shows(web, processes):
    (folder := processes.agents() / "cards").mkdir()
    shutil.copy(ROOT / "tests/support/card_agent.py", folder / "agent.py")
    web.open("cards")
    web.say("Find my card")
    web.shows("find_card says xxxx xxxx xxxx 1234")
    web.is_idle()
    web.say("check")
    web.shows("check_job says xxxx xxxx xxxx 1234")
    assert "4111 1111" not in web.page.content()
    assert not any(b"4111 1111" in path.read_bytes() for path in folder.glob(".adk/*.db*"))


def test_stop_at_50_percent_and_the_result_arrives_once_with_the_next_message(web):
    web.open("export_agent", EXPORT_ROWS_PER_SECOND="2500")
    web.say("Export my data to CSV")
    web.shows("The CSV export is at 50%.")
    web.page.locator("app-chat-panel button", has_text="stop").click()
    web.is_idle()
    assert "done" not in web.stored_statuses()
    web.say("Is it done yet?")
    web.shows("The CSV export is done: 28,")
    web.is_idle()
    assert web.stored_statuses().count("done") == 1


def test_another_response_in_the_middle_of_a_run_loses_nothing(web, processes):
    # The page drops the dialog's response if an event arrives while it is open. So the job waits
    # for a worker, and we use the 20 quiet seconds after its second check-in.
    web.open("export_agent", LONGRUN_ENQUEUE_ONLY="true")
    web.say("Export my data to CSV")
    expect(web.page.get_by_text("The CSV export is under way")).to_have_count(2)
    web.send_another_response("export_data", {"status": "in-progress", "progress": "7%"})
    # The job's record wins over what a client sends.
    expect(web.page.get_by_text("The CSV export is under way")).to_have_count(3)
    processes.start("adk-longrun", "worker", processes.agents())
    web.shows("The CSV export is done: 28,")
    web.is_idle()
    assert web.stored_statuses().count("done") == 1


def test_a_person_plays_the_outside_system_for_the_manual_agent(web):
    web.open("manual_export_agent")
    web.say("Export my data to CSV")
    web.shows("ticket:")
    for status, progress in (("in-progress", "50%"), ("done", "100%")):
        web.send_another_response("export_data", {"status": status, "progress": progress})
        web.shows(f"status: {status}, progress: {progress}")
    assert web.stored_statuses() == ["in-progress", "in-progress", "done"]


def test_a_slow_verification_goes_to_a_supervisor_in_a_second_terminal(web, processes):
    web.open("support_agent", VERIFY_DELAY_SECONDS="600")
    web.say("Refund order A1001")
    web.shows("I am still on it.")
    web.shows("Shall I bring in a supervisor?")
    web.say("yes")
    web.shows("is waiting for a supervisor")
    processes.run("adk-longrun", "resolve", processes.jobs()[-1]["job_id"], "approve")
    web.shows("I have refunded $79.99")
    web.is_idle()


def test_a_build_is_refused_and_the_next_is_approved_after_a_kill_while_it_asks(web, monkeypatch):
    configure_release(monkeypatch)
    web.open("build_agent")
    questions = web.page.locator("app-chat-panel p", has_text="Publish it?")
    web.say("Build the release")
    expect(questions).to_have_count(1)
    web.say("nope")
    web.shows("ended without its last step")
    web.say("Build the release")
    expect(questions).to_have_count(2)
    web.is_idle()
    web.server.kill()
    web.server.wait()
    web.serve()
    web.page.reload()
    expect(questions).to_have_count(2)
    web.say("yes")
    web.shows("passed all 3 steps")
    assert steps_run() == ["compile", "test", "compile", "test", "publish"]
