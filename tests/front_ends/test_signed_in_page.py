"""`router(page=True)` behind an app's own sign-in, in a real Chromium."""

import re
import shutil
import sys
from contextlib import ExitStack, chdir

import pytest
from playwright.sync_api import expect
from support.page import box, button, card, listed, say, shows
from support.postgres import free_port
from support.processes import ROOT, Processes

expect.set_options(timeout=60_000)

DESKTOP = {"width": 1180, "height": 760}
PHONE = {"width": 360, "height": 700}
# Headless Chromium has nowhere to show one.
NOTIFICATIONS = """
window.notified = [];
window.Notification = class {
  static permission = "default";
  static async requestPermission() { this.permission = "granted"; }
  constructor(title, { body }) { notified.push(Object.assign(this, { title, body })); }
  close() {}
};
"""


@pytest.fixture(scope="module")
def shop(browser, tmp_path_factory):
    with Processes(folder := tmp_path_factory.mktemp("shop")) as processes, chdir(folder):
        (folder / "parrot").mkdir()
        shutil.copy(ROOT / "tests/support/page_agent.py", "parrot/agent.py")
        shutil.copy(ROOT / "tests/support/signed_in_app.py", "shop.py")
        port, store = free_port(), str(folder / "longrun.db")
        server = processes.start(sys.executable, "shop.py", port, LONGRUN_DATABASE_URL=store)
        server.shows("Uvicorn running")
        server.url, server.folder = f"http://127.0.0.1:{port}", folder
        yield server
        assert "Traceback" not in server.output


@pytest.fixture
def sign_in(browser, shop):
    """Each user has a browser of their own."""
    errors = []

    def open_chat(name, viewport=DESKTOP):
        context = stack.enter_context(browser.new_context(viewport=viewport))
        context.on("weberror", lambda error: errors.append(str(error.error)))
        context.add_init_script(NOTIFICATIONS)
        page = context.new_page()
        page.goto(f"{shop.url}/login?name={name}")
        expect(page.locator("#welcome h2")).to_have_text("Shop assistant")
        return page

    with ExitStack() as stack:
        yield open_chat
    assert errors == []


def test_two_users_each_see_their_own_chats_and_no_operators_view(sign_in, shop):
    ada, lin = sign_in("ada"), sign_in("lin", PHONE)
    say(ada, "noisy Exporting Ada's orders")
    expect(card(ada, "Noisy")).to_contain_text("10%")
    say(ada, "refund A1001")
    expect(card(ada, "Refund").locator(".badge")).to_have_text("Waiting for staff")
    expect(card(ada, "Refund").get_by_role("button")).to_have_text(["Cancel"])
    say(lin, "deploy Publish Lin's post?")
    expect(button(lin, "Yes")).to_be_in_viewport()
    for name, page in (("desktop", ada), ("phone", lin)):
        page.screenshot(path=ROOT / "screenshots" / f"signed_in_{name}.png")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        expect(page.locator("#conversations li")).to_have_count(1)
        expect(page.locator("#to-jobs:visible, #agent:visible")).to_have_count(0)
        assert "adk-longrun" not in page.title() + page.locator("body").inner_text()
    expect(listed(ada, "Ada's orders")).not_to_contain_text("Needs an answer")
    button(lin, "Yes").click()
    shows(lin, "deployed")

    lin.goto(ada.url)
    expect(lin.get_by_text("That conversation has been deleted.")).to_be_visible()
    lin.goto(f"{shop.url}/help/chat/#/jobs")
    expect(lin.locator("#jobs")).to_be_hidden()
    assert "Ada" not in lin.content()
    assert lin.request.get(f"{shop.url}/help/chat/operator/jobs").status == 404


def test_news_in_another_chat_is_marked_counted_and_notified(sign_in, shop):
    page = sign_in("kim")
    button(page, "Notify me of news").click()
    expect(button(page, "Notify me of news")).to_be_hidden()
    say(page, "linger a while")
    shows(page, "in-progress")
    page.get_by_role("link", name="New chat").click()
    say(page, "say Something else")
    expect(listed(page, "Something else")).to_be_visible()
    expect(page.locator(".unread")).to_have_count(0)

    (shop.folder / "a while").touch()
    expect(listed(page, "linger a while")).to_contain_text("Unread")
    expect(page).to_have_title("(1) Shop assistant")
    notified = page.evaluate("notified.map(({ title, body }) => [title, body])")
    assert notified == [["linger a while", "News: [None]"]]
    page.evaluate("notified[0].onclick()")
    shows(page, "[None]")
    expect(page).to_have_title("Shop assistant")
    page.get_by_role("link", name="New chat").click()
    page.reload()
    expect(listed(page, "linger a while")).to_be_visible()
    expect(page.locator(".unread")).to_have_count(0)


def test_a_signed_out_users_words_wait_for_them_and_never_reach_the_next_user(sign_in, shop):
    page = sign_in("max")
    page.context.clear_cookies()
    expect(page.get_by_role("heading", name="You have been signed out")).to_be_visible()
    page.evaluate("document.querySelector('#signed-out').showModal = () => {}")
    page.keyboard.press("Escape")
    say(page, "say Max's secret")
    box(page).fill("Max's draft")

    page.reload()
    expect(page.get_by_role("heading", name="Who are you?")).to_be_visible()
    page.goto(f"{shop.url}/login?name=eve")
    expect(page.locator("#welcome")).to_be_visible()
    say(page, "say Hello")
    shows(page, re.compile("^Hello"))
    assert ("Max" not in page.content(), box(page).input_value()) == (True, "")

    page.request.get(f"{shop.url}/login?name=max")  # In another tab
    shows(page, re.compile("^Max's secret"))
    expect(box(page)).to_have_value("Max's draft")
    expect(page.locator("#conversations li")).to_have_count(1)
