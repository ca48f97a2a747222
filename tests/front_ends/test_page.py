"""The page of `adk-longrun serve` in a real Chromium. Each leaves a picture in screenshots/."""

import io
import re
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect
from support.page import TOKEN, Server, Site, box, bubbles, button, card, listed, say, shows
from support.processes import ROOT, Processes, until

expect.set_options(timeout=60_000)

MARKUP = '<img src="/leak" onerror="document.title=1"><script>document.title=1</script>'
LONG_NAME = "ask_the_account_manager_for_a_reference"
PHONE = {"width": 360, "height": 700}
TALL = "say " + "\n\n".join(f"Line {n}" for n in range(30))
STORED = "({ ...sessionStorage })"
OVERFLOWS = "nodes => nodes.some(node => node.scrollWidth > node.clientWidth)"


@pytest.fixture(scope="module")
def server(browser, tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("page")) as processes:
        (server := Server(processes)).start()
        yield server
        server.process.terminate()
        server.process.wait(60)
    output = "".join(process.output for process in processes.started)
    # ADK logs whatever ends a graph's node, even a cancel.
    raised = set(re.findall(r"(?m)^Traceback.*\n(?: .*\n)*[\w.]*?(\w+)(?::|$)", output))
    assert raised <= {"JobError", "JobCancelled", "DynamicNodeFailError"}, output
    assert output.count("JobError: ") == output.count("noisy failed"), output


@pytest.fixture
def site(browser, server, request):
    for name in ("fail", "mended"):
        (server.folder / name).unlink(missing_ok=True)
    with browser.new_context(viewport={"width": 1180, "height": 760}) as context:
        yield (site := Site(server, context))
        context.pages[0].screenshot(path=ROOT / "screenshots" / f"{request.node.name}.png")
    assert site.errors == []
    assert [url for url in site.requests if not url.startswith(server.url)] == []


def badge(page, name):
    return card(page, name).locator(".badge")


def downloaded(page, name):
    with page.expect_download() as download:
        page.get_by_role("link", name=f"Download {name}").click()
    return download.value.suggested_filename, Path(download.value.path()).read_bytes()


def width_of(picture):
    expect(picture).to_be_visible()
    return picture.evaluate("image => image.decode().then(() => image.naturalWidth)")


def test_an_export_is_a_card_in_words_with_its_file_and_its_tool_calls_folded(site):
    page = site.tab()
    page.get_by_label("Agent").first.select_option("export_agent")
    expect(page.get_by_role("heading", name="Export agent")).to_be_visible()
    say(page, "Export my data to CSV")
    name, data = downloaded(page, "airports")
    assert (site.server.folder / "exports" / name).read_bytes() == data
    expect(badge(page, "Export data csv")).to_have_text("Done")
    assert "export_data" not in page.locator("#log").inner_text()
    page.get_by_text(re.compile(r"Used \d tools?")).last.click()
    expect(page.locator(".tools pre").last).to_be_visible()


def test_with_no_key_the_phrases_and_a_questions_choices_are_buttons(site):
    page = site.tab("chat/export_agent")
    button(page.locator("#welcome"), "Which tables are there?").click()
    shows(page, "tables: airports")
    say(page, "Export airports to XML")
    offered = page.get_by_role("group", name="Suggested messages")
    expect(offered.get_by_role("button")).to_have_text(["csv", "json", "jsonl", "excel"])
    page.reload()
    button(offered, "jsonl").click()
    shows(page, "The JSONL export of airports is done")
    expect(offered).to_be_hidden()


def test_a_picture_is_shown_in_place_and_a_file_over_20_mib_is_a_download(site):
    page = site.chat("make_files now")
    assert width_of(card(page, "Make files").get_by_role("img", name="chart.png")) == 240
    assert downloaded(page, "large.bin") == ("large.bin", bytes(21 << 20))


def test_a_card_has_its_newest_findings_as_screened_and_a_timer_its_next_firing(site):
    page = site.chat(f"find {MARKUP}")
    findings = card(page, "Find").get_by_role("listitem").locator("span")
    expect(findings).to_have_text(["first", "the ****", "rows: 3"])
    site.release("found")
    expect(badge(page, "Find")).to_have_text("Done")
    say(page, "remind Water the plants")
    for _ in range(2):
        expect(findings).to_have_text(["the ****", "rows: 3", MARKUP])
        expect(card(page, "Find")).to_contain_text("4 findings")
        expect(card(page, "Timer Water the plants")).to_contain_text(
            re.compile("Next: .* in 2 days")
        )
        page.reload()


def test_uploads_reach_the_model_and_those_that_cannot_are_refused_at_once(site):
    def attach(name, data):
        with page.expect_file_chooser() as chooser:
            button(page, "Attach a file").press("Enter")
        Path(name).write_bytes(data)
        chooser.value.set_files(Path(name).absolute())

    page = site.tab()
    Image.new("RGB", (64, 32), "red").save(png := io.BytesIO(), "PNG")
    attach("red.png", png.getvalue())
    for file, cause in [
        (
            ("big.txt", b"x" * (7 << 20)),
            "big.txt is too large. A message can have 7 MiB",
        ),
        (("a.zip", b"PK\0\xff"), "a.zip is not a PNG, JPEG, WebP, PDF or UTF-8"),
        (("empty.txt", b""), "empty.txt is empty"),
    ]:
        attach(*file)
        expect(page.locator("#composer .error")).to_contain_text(cause)
    attach("wrong.txt", b"no")
    button(page, "Remove wrong.txt").click()
    attach("notes.csv", b"a,b")
    say(page, "read these")
    shows(page, f"red.png: {png.tell()} bytes. notes.csv: 3 bytes.")
    page.reload()
    assert width_of(page.locator("#log").get_by_role("img", name="red.png")) == 64
    expect(page.locator("#log .user")).to_have_text("notes.csvread these")


def test_a_double_click_on_cancel_cancels_one_job(site):
    page = site.chat("linger upper & lower")
    expect(page.locator("#dock .badge")).to_have_text(["Running"] * 2)
    upper, lower = page.locator("#dock .args").all_inner_texts()
    expect(page.locator("progress:visible")).to_have_count(0)  # Neither has reported.
    button(card(page, lower), "Cancel").hover()
    for count in (1, 2):  # The other card moves under the pointer between the two clicks.
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        expect(page.locator("#dock .args")).to_have_text([upper])
    expect(page.locator("#dock button:hover")).to_have_count(1)
    say(page, "say over")
    shows(page, re.compile("^over"))
    assert sum(url.endswith("/cancel") for url in site.requests) == 1
    site.release(upper)
    expect(page.locator("#log .badge")).to_have_text(["Cancelled", "Done"])


def test_a_restart_loses_and_doubles_nothing_and_leaves_no_error_behind(site):
    old, new = site.chat("linger restarted"), site.tab()
    shows(old, "in-progress")
    expect(listed(new, "linger restarted")).to_be_visible()
    site.server.process.kill()
    try:
        expect(old.get_by_role("alert").filter(has_text="Disconnected")).to_be_visible()
        button(old, "Cancel").click()
        expect(old.locator(".card .error")).to_have_text("The server cannot be reached.")
        say(old, "say Are you there?")
        say(new, "say My first words")
        expect(new.locator(".unsent .user")).to_have_text("say My first words")
        new.goto("about:blank")
    finally:
        site.server.start()
    new.go_back()
    shows(new, re.compile("^My first words"))
    assert bubbles(new) == ["say My first words", "My first words"]
    shows(old, re.compile("^Are you there"))
    expect(old.get_by_role("alert")).to_have_count(0)
    site.release("restarted")
    shows(old, "[None]")
    assert (before := bubbles(old)).count("say Are you there?") == 1
    old.reload()
    expect(old.locator("#log .badge")).to_have_text(["Done"])
    assert bubbles(old) == before


def test_a_retry_from_another_window_comes_into_view_and_is_offered_once(site):
    page = site.chat("noisy Out of paper")
    expect(page.locator("#dock .card")).to_contain_text("10%")
    site.release("fail")
    shows(page, "failed")
    say(page, TALL)
    shows(page, re.compile("^Line 29"))
    [failed] = site.jobs("noisy paper")
    other = site.tab(f"jobs/{failed['job_id']}")
    site.release("mended")
    button(other, "Retry").click()
    expect(page.get_by_text("Trying again: Noisy")).to_be_in_viewport()
    expect(page.locator(".agent").get_by_text("It worked this time.")).to_be_in_viewport()
    expect(page.locator("#log .badge")).to_have_text(["Failed", "Done"])
    page.reload()
    expect(page.locator("#log .title strong")).to_have_text(["Noisy", "Noisy, tried again"])
    expect(page.get_by_text("Trying again: Noisy")).to_have_count(1)
    expect(other.locator("#detail .badge")).to_have_text("Done")
    other.go_back()
    expect(other.get_by_role("link", name="See the new try")).to_be_visible()
    expect(button(other, "Retry")).to_have_count(0)


def test_a_reader_who_has_scrolled_up_stays_there_and_is_told_of_news(site):
    page = site.chat("linger scrolled")
    shows(page, "in-progress")
    say(page, TALL)
    expect(page.get_by_text("Line 29", exact=True)).to_be_in_viewport()
    bubbles(page)
    page.locator("#scroller").press("Home")
    expect(button(page, "Jump to the latest")).to_be_visible()
    expect(page.locator(".day").first).to_be_in_viewport()
    site.release("scrolled")
    shows(page, "[None]")
    expect(page.locator(".day").first).to_be_in_viewport()
    button(page, "New messages").click()
    expect(page.locator(".agent").last).to_be_in_viewport()
    expect(page.locator("#latest")).to_be_hidden()


def test_jobs_are_searched_on_the_server_and_paged(site):
    chat = site.chat("refund Z1001")
    expect(badge(chat, "Z1001")).to_have_text("Needs an answer")
    say(chat, "refund " + " & ".join(f"filler{n}" for n in range(50)))
    expect(chat.locator("#questions .card")).to_have_count(51)
    page = site.tab("jobs")
    rows = page.locator("tbody tr")
    page.get_by_label("Search").fill("refund")
    expect(rows.filter(has_text="filler")).to_have_count(50)
    button(page, "Next").click()
    expect(rows.first).to_contain_text("Z1001")
    for words in ("z1001", site.jobs("Z1001")[0]["job_id"]):
        page.get_by_label("Search").fill("no-such-job")
        expect(page.get_by_text("No jobs match.")).to_be_visible()
        page.get_by_label("Search").fill(words)
        expect(rows).to_have_text([re.compile("Refund Z1001")])
    session = f"{site.server.url}/apps/parrot/sessions/{chat.url.rpartition('/')[2]}"
    assert site.context.request.delete(session).ok  # Its questions would fill the first page.


def test_a_no_is_shown_as_the_answer_and_a_double_click_gives_it_once(site):
    page = site.chat("deploy Ship version 2?")
    yes, no = button(page, "Yes"), button(page, "No")
    colour = "node => getComputedStyle(node).backgroundColor"
    assert yes.evaluate(colour) != no.evaluate(colour)
    no.dblclick()
    expect(badge(page, "Deploy")).to_have_text("Answered: no")
    say(page, "refund A1001")
    expect(button(page, "Deny")).to_have_count(0)
    page.get_by_role("link", name="An operator answers this").click()
    button(page, "Deny").dblclick()
    for name, answer in (("Refund A1001", "deny"), ("Ship version 2?", "no")):
        expect(page.get_by_role("row", name=name)).to_contain_text(f"Answered: {answer}")
    page.get_by_role("link", name="Open its conversation").click()
    expect(page.locator("#log .badge")).to_have_text(["Answered: no", "Answered: deny"])
    expect(page.locator("#log :is([data-tone=done], progress, .error):visible")).to_have_count(0)
    assert sum(url.endswith("/resolve") for url in site.requests) == 2


def test_another_tabs_chat_is_listed_marked_and_deleted_with_its_jobs(site):
    page = site.tab()
    expect(box(page)).to_be_focused()
    other, row = site.chat("choose Delete me"), listed(page, "choose Delete me")
    expect(row).to_contain_text("Needs an answer")
    questions = site.context.request.get(f"{site.server.url}/operator/questions").json()
    expect(page.locator("#to-jobs")).to_have_text(f"Jobs {questions}", use_inner_text=True)
    row.get_by_role("button", name="Delete").click()
    expect(page.locator("#delete")).to_contain_text("wrote to the server's disk stay there")
    page.keyboard.press("Enter")  # The dialog opens on "Keep it".
    row.get_by_role("button", name="Delete").click()
    assert [job["state"] for job in site.jobs("Delete me")] == ["pending"]
    button(page, "Delete").click()
    expect(row).to_have_count(0)
    assert [job["state"] for job in site.jobs("Delete me")] == ["cancelled"]
    expect(other.get_by_text("That conversation has been deleted.")).to_be_visible()
    say(other, "wipe the disk")
    expect(listed(other, "wipe the disk")).to_contain_text("Needs an answer")
    button(other, "Deny").click()
    expect(other.locator(".badge")).to_have_text("Denied")
    expect(listed(other, "wipe the disk")).not_to_contain_text("Needs an answer")


def test_a_draft_outlasts_a_reload_and_a_reply_has_a_time_and_can_be_copied(site):
    site.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page = site.chat("say Some **bold** words")
    reply = page.locator(".said:has(.agent:not([aria-busy]))")
    expect(reply.locator("time")).to_have_text(re.compile(r"\d:\d\d"))
    button(reply, "Copy").press("Enter")
    expect(button(reply, "Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == "Some **bold** words"
    box(page).fill("Half a thought")
    page.reload()
    expect(box(page)).to_have_value("Half a thought")
    page.get_by_role("link", name="New chat").click()
    expect(box(page)).to_have_value("")


def test_markdown_streams_in_and_all_other_text_stays_text(site):
    page = site.chat("stream **first** second")
    expect(page.locator(".agent strong")).to_have_text("first")
    expect(page.locator(".agent")).to_have_text("first")
    site.release("stream")
    expect(page.locator(".agent:not([aria-busy])")).to_have_text("first second")
    links = "![a](/leak) [b](javascript:document.title=1) [c](https://example.com)"
    for message in (f"say {MARKUP} {links}", f"ask {MARKUP}", f"noisy {MARKUP}"):
        say(page, message)
    expect(page.locator(".card .message")).to_have_text([MARKUP, MARKUP])
    expect(page.locator(".agent.bubble").nth(1)).to_contain_text(MARKUP)
    site.release("fail")
    shows(page, "failed")
    bubbles(page)
    hrefs = page.locator(".markdown a").evaluate_all("links => links.map(each => each.protocol)")
    assert hrefs == ["http:", "https:"]
    page.locator("#to-jobs").click()
    page.get_by_label("Search").fill("noisy onerror")
    page.get_by_role("link", name=f"Noisy {MARKUP}").click()
    expect(page.locator("#detail .message")).to_have_text(MARKUP)
    assert page.locator("main img:not(#welcome img), main script").count() == 0
    assert page.title().endswith("adk-longrun")
    assert [url for url in site.requests if "leak" in url] == []


def test_on_a_phone_two_questions_are_in_view_and_the_chat_keeps_half_the_height(site):
    page = site.chat("linger " + " & ".join(f"phone{n}" for n in range(4)))
    page.set_viewport_size(PHONE)
    expect(page.locator("#dock .card")).to_have_count(4)
    shows(page, "in-progress")
    say(page, "choose Which colour?")
    say(page, f"{LONG_NAME} Which reference?")
    for target in (button(page, "blue"), page.get_by_label("Your answer")):
        expect(target).to_be_in_viewport(ratio=0.9)
    assert page.locator("#scroller").bounding_box()["height"] >= PHONE["height"] / 2
    targets = page.locator(":is(button, .button, summary, input, header a):visible")
    assert min(targets.evaluate_all("nodes => nodes.map(node => node.offsetHeight)")) >= 44
    page.set_viewport_size(PHONE | {"width": 320})
    say(page, f"ask {'W' * 80}")
    expect(card(page, "WWW")).to_be_visible()
    assert not page.locator("html, #scroller, #open-jobs").evaluate_all(OVERFLOWS)
    page.locator("#to-jobs").click()
    expect(page.get_by_role("link", name="WWW")).to_be_visible()
    assert not page.locator("#jobs > section").evaluate_all(OVERFLOWS)


def test_it_works_by_keyboard_on_a_phone_in_the_dark_and_behind_a_token(site):
    site.context.clear_cookies()
    page = site.tab()
    page.set_viewport_size(PHONE)
    page.emulate_media(color_scheme="dark")

    def enter(text, focused):
        expect(focused).to_be_focused()
        page.keyboard.type(text)
        page.keyboard.press("Enter")

    def go_to(target, key="Shift+Tab"):
        expect(target).to_be_visible()
        for _ in range(40):
            if target.evaluate("node => node === document.activeElement"):
                break
            page.keyboard.press(key)
        return target

    enter(TOKEN, page.get_by_label("This server needs its token"))
    enter("choose By keyboard?", box(page))
    enter("", go_to(button(page, "blue")))
    shows(page, "'answer': 'blue'")
    enter("ask Who?", box(page))
    enter("Ada", go_to(page.get_by_label("Your answer")))
    shows(page, "'answer': 'Ada'")
    enter("wipe everything", box(page))
    enter("", go_to(button(page, "Allow")))
    shows(page, "wiped")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 22, 27)"
    enter("", go_to(button(page, "Conversations")))
    enter("", go_to(button(page, "Delete choose By keyboard?"), "Tab"))
    enter("", go_to(button(page, "Delete"), "Tab"))
    expect(listed(page, "By keyboard")).to_have_count(0)
    enter("", page.get_by_role("link", name="New chat"))
    expect(box(page)).to_be_focused()


def attach_text(page, name, size):
    page.locator("#composer input").set_input_files(
        {"name": name, "mimeType": "text/plain", "buffer": b"x" * size}
    )
    expect(page.locator("#attachments")).to_contain_text(name)


def wait_until_kept_outside_the_tab(page, key):
    until(lambda: any(key in k and "place" in v for k, v in page.evaluate(STORED).items()))


def test_a_drafts_files_outlast_a_reload_and_a_look_at_another_chat(site):
    page = site.chat("say A chat with a draft")
    attach_text(page, "small.txt", 10)
    attach_text(page, "large.txt", 6 << 20)
    box(page).fill("read")
    wait_until_kept_outside_the_tab(page, "files")
    page.reload()
    expect(page.locator("#attachments .clipped")).to_have_text(["small.txt", "large.txt"])
    page.get_by_role("link", name="New chat").click()
    expect(page.locator("#attachments .chip")).to_have_count(0)
    page.go_back()
    expect(box(page)).to_have_value("read")
    box(page).press("Enter")
    shows(page, f"small.txt: 10 bytes. large.txt: {6 << 20} bytes.")
    page.reload()
    shows(page, "large.txt: ")
    expect(page.locator("#attachments .chip")).to_have_count(0)


def test_a_large_message_that_could_not_be_sent_outlasts_a_reload(site):
    page = site.chat("say Before the outage")
    page.route("**/messages", lambda route: route.abort())
    attach_text(page, "report.txt", 4 << 20)
    say(page, "read")
    wait_until_kept_outside_the_tab(page, "outbox")
    page.reload()
    expect(page.locator(".unsent")).to_contain_text("report.txt")
    page.unroute("**/messages")
    shows(page, f"report.txt: {4 << 20} bytes.")


def test_another_agents_news_is_listed_and_counted(site):
    page = site.chat("linger elsewhere")
    shows(page, "in-progress")
    page.get_by_label("Agent").first.select_option("export_agent")
    expect(page.get_by_role("heading", name="Export agent")).to_be_visible()
    site.release("elsewhere")
    news = page.locator("#elsewhere a").filter(has_text="linger elsewhere")
    expect(news).to_contain_text("Unread · Parrot")
    expect(page).to_have_title(re.compile(r"^\(\d+\) "))
    news.click()
    shows(page, "[None]")
    expect(listed(page, "linger elsewhere")).not_to_contain_text("Unread")


def test_a_jobs_detail_has_local_times_and_the_findings_that_were_read(site):
    chat = site.chat("find In the detail")
    expect(card(chat, "Find")).to_contain_text("rows: 3")
    say(chat, "remind Detailed timer")
    expect(card(chat, "Timer")).to_contain_text("Next:")
    page = site.tab(f"jobs/{site.jobs('find detail')[0]['job_id']}")
    expect(page.locator("#detail li span").first).to_have_text("first")
    expect(page.locator("#detail li span").nth(2)).to_have_text("rows: 3")
    page.goto(f"{site.server.url}/#/jobs/{site.jobs('Detailed timer')[0]['job_id']}")
    expect(page.locator("dt:text-is('Waits until') + dd")).to_have_text(
        re.compile(r"\d+/\d+/20\d\d, ")
    )
    assert not re.search(r"\b\d{10}\b", page.locator("#detail dl").inner_text())


def test_cancelling_a_graphs_job_is_no_error(site):
    page = site.tab("chat/chain")
    say(page, "never released")
    button(page, "Cancel").click()
    expect(page.locator("#log .note")).to_have_text(["Cancelled."])
    expect(badge(page, "Linger")).to_have_text("Cancelled")
    page.reload()
    expect(page.locator("#log .note")).to_have_text(["Cancelled."])
    expect(page.locator("#log .error:visible")).to_have_count(0)
