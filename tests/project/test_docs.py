"""The manual's code runs, and its links and lists are true."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support.processes import BIN, ROOT

import adk_longrun
from adk_longrun._delivery.transcript import FINAL_SPELLINGS

PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("agents/*/README.md")),
]
SAMPLES = {
    "gemini_batch.py": r"goes to a mock.*is done. \['A canned answer.', 'A canned answer.'\]",
    "mcp_task.py": r"Which flavour\?.*One lemon cake",
    "outside_service.py": r"in-progress.*signed webhook has come.*is done.*sunrise.mp4",
    "chat_bot.py": r"How is it going.*\[slides\].*redeployed.*bot: The sales report is done",
    "inject_progress.py": r"at 0%.*at 50%.*done, at 100%.*was dropped",
    "voice_call.py": r"orders is done.*invoices.*hangs up.*invoices is done.*that was all",
    "wait_for_outside_job.py": r"start_rollout.*Waited 2 seconds.*check_rollout.*has finished",
}


def snippets(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text())


# The tutorial's snippets are separate files, and test_tutorial.py runs them.
PAGES_WITH_CODE = [page for page in PAGES if snippets(page) and page.name != "tutorial.md"]


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_a_pages_snippets_run(page, processes):
    code = "\n".join(snippets(page))
    Path("page.py").write_text(code)
    if "def test_" in code:
        assert "passed" in processes.run("pytest", "page.py", "-p", "no:asyncio")
    else:
        assert "Traceback" not in processes.run(sys.executable, "page.py")


def test_the_agent_of_the_jobs_page_does_its_job_in_adk_run(processes):
    Path("counter").mkdir()
    Path("counter/agent.py").write_text("\n".join(snippets(ROOT / "docs/jobs.md")))
    Path("counter/a.txt").write_text("one two three")
    assert "words: 3" in processes.run("adk", "run", "counter", "count_words folder=counter")


def test_the_readmes_agent_takes_commands_with_no_key_and_no_rules(processes):
    code = "\n".join(snippets(ROOT / "README.md")).replace('"gemini-3.8-flash"', "choose_model()")
    Path("reporter").mkdir()
    Path("reporter/agent.py").write_text(f"from adk_longrun.offline import choose_model\n{code}")
    assert "is done: pages: 1" in processes.run("adk", "run", "reporter", "render pages=1")


def test_the_harness_page_prints_what_its_comments_say(processes):
    code = snippets(ROOT / "docs/harness.md")[0]
    Path("chat.py").write_text(code)
    started, done = re.findall(r"print\(.*\)  # (.*)", code)
    output = processes.run(sys.executable, "chat.py")
    assert output.index(started) < output.index(done)


#: The research desk is a server, and has tests of its own.
SCRIPTS = sorted(set(ROOT.glob("samples/*.py")) - {ROOT / "samples/research_desk.py"})


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.name)
def test_a_sample_runs(script, processes):
    assert re.search(SAMPLES[script.name], processes.run(sys.executable, script), re.DOTALL)


def test_links_lead_somewhere():
    links = [
        (page, to) for page in PAGES for to in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    ]
    assert [link for link in links if not (link[0].parent / link[1]).exists()] == []


def test_links_to_headings_lead_to_one():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}

    links = [
        (page.parent / to if to else page, anchor)
        for page in PAGES
        for to, anchor in re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", page.read_text())
    ]
    assert [(to.name, anchor) for to, anchor in links if anchor not in anchors(to)] == []


def test_the_lists_are_complete():
    reference, harness = (
        (ROOT / "docs" / name).read_text() for name in ("reference.md", "harness.md")
    )

    def is_listed(name):
        """At the start of a heading, a row or a paragraph of its own."""
        return re.search(rf"(?m)^(## |\| (`\w+`, )*)?`(@|await )?{name}[`(]", reference)

    assert [name for name in adk_longrun.__all__ if not is_listed(name)] == []
    assert [word for word in FINAL_SPELLINGS if f"`{word}`" not in harness] == []
    code = "".join(
        path.read_text() for part in ("src", "agents") for path in (ROOT / part).rglob("*.py")
    )
    settings = set(
        re.findall(r'"((?:LONGRUN|EXPORT|BUILD|VERIFY|COLLEAGUE|SUPPORT|WATCH)_[A-Z_]+)"', code)
    )
    settings.discard("LONGRUN_CUT_OFF")  # It is an event's error code.
    assert {
        name for name in settings if f"\n{name}=" not in (ROOT / ".env.example").read_text()
    } == set()


def test_the_cloud_run_recipe_keeps_secrets_out_of_the_image_and_artifacts_in_a_bucket():
    [recipe] = re.findall(r"(?ms)^```sh\n(DATABASE=.*?)^```", (ROOT / "docs/hosts.md").read_text())
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    Path(f"adk_longrun-{version}-py3-none-any.whl").touch()
    Path("printer").mkdir()
    Path("printer/agent.py").touch()
    Path("printer/.env").write_text("GOOGLE_API_KEY=secret")
    Path("gcloud").write_text('#!/bin/sh\necho "$@" > called; cp -r "$5" image\n')
    Path("gcloud").chmod(0o755)
    path = os.pathsep.join([str(Path.cwd()), str(BIN), os.environ["PATH"]])
    places = {"PATH": path, "HOME": str(Path.cwd()), "TMPDIR": str(Path.cwd())}
    subprocess.run(["sh", "-ec", recipe], env=os.environ | places, check=True, input=b"")

    dockerfile, called = Path("image/Dockerfile").read_text(), Path("called").read_text()
    assert "--session_service_uri=postgresql+psycopg://app@" in dockerfile
    assert "--artifact_service_uri=gs://" in dockerfile
    assert "LONGRUN_DATABASE_URL=postgresql+psycopg://app@" in called
    assert "--set-secrets=PGPASSWORD=" in called
    assert not Path("image/agents/printer/.env").exists()
