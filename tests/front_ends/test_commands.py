"""Stock `adk run` and `adk-longrun`, as real processes."""

import csv
import json
import re
import subprocess
import sys
from pathlib import Path

import airportsdata
import pytest
from support.processes import BIN, ROOT, need, until

from adk_longrun.testing import MockGemini, api_error, call

BOTH = "Export my data to both CSV and JSON simultaneously"
QUICK = {"EXPORT_ROWS_PER_SECOND": "0"}


def test_adk_run_reports_two_exports_by_itself_and_the_files_equal_the_source(processes):
    output = processes.run("adk", "run", processes.agents() / "export_agent", BOTH, cold=True)
    for kind in ("CSV", "JSON"):
        assert re.search(
            f"(?s){kind} export has started.*{kind} export is at 50%.*{kind} export is done", output
        )
    assert not re.search("HITL|PAUSED|Traceback", output)
    airports = list(airportsdata.load().values())
    [as_csv], [as_json] = (list(Path("exports").glob(f"*.{kind}")) for kind in ("csv", "json"))
    assert json.loads(as_json.read_text(encoding="utf-8")) == airports
    with as_csv.open(encoding="utf-8", newline="") as file:
        assert list(csv.DictReader(file)) == [
            {k: str(v) for k, v in row.items()} for row in airports
        ]


def test_interactively_the_next_line_is_a_normal_message(processes):
    chat = processes.start("adk", "run", processes.agents() / "export_agent", **QUICK)
    for line in ("Export my data to CSV", "Start a JSON data export", "exit"):
        chat.type(line)
    output = chat.finish()
    assert (output.count("export is done"), "HITL" in output) == (2, False)


@pytest.mark.parametrize(
    ("agent", "expected"),
    [
        ("export", "JSON export is done"),
        ("build", "(?s)passed all.*build failed"),
        ("support", "have refunded"),
    ],
)
def test_the_replay_files(processes, agent, expected):
    replay = ROOT / "samples" / f"{agent}.replay.json"
    folder = processes.agents() / f"{agent}_agent"
    output = processes.run(
        "adk", "run", folder, "--replay", replay, VERIFY_DELAY_SECONDS="0", **QUICK
    )
    assert re.search(expected, output)


@pytest.mark.parametrize("rejected", [False, True])
def test_with_a_key_in_a_windows_dot_env_the_real_client_is_used(processes, monkeypatch, rejected):
    monkeypatch.delenv("PYTHON_DOTENV_DISABLED")
    first = (
        api_error(400, "API key not valid") if rejected else call("export_data", export_type="csv")
    )
    with MockGemini(first, then="From the mock.") as mock, mock.serve() as url:
        text = (
            "GOOGLE_API_KEY = 'not-a-real-key'\r\nEXPORT_DIR=\"my exports\" \r\nEXPORT_TABLE=\r\n"
        )
        Path(".env").write_bytes(text.encode("utf-8-sig"))
        agent = processes.agents() / "export_agent"
        output = processes.run("adk", "run", agent, "go", code=rejected, GOOGLE_GEMINI_BASE_URL=url)
    if rejected:
        assert ("API key not valid" in output, "offline" in output) == (True, False)
    else:
        assert [mock.responses(n)[0]["progress"] for n in (1, 2, 3)] == ["0%", "50%", "100%"]
        assert (len(mock.requests), len(list(Path("my exports").iterdir()))) == (4, 1)


def test_a_supervisor_answers_from_a_second_terminal(processes):
    chat = processes.start(
        "adk", "run", processes.agents() / "support_agent", VERIFY_SERVICE_STATUS="down"
    )
    chat.type("Refund A1002")
    chat.shows("Shall I open a ticket").type("Get me a supervisor for A1002")
    chat.shows("is waiting for a supervisor")
    job_id = processes.jobs()[-1]["job_id"]
    assert re.search(
        rf"{job_id} +ask_supervisor +pending.*Approve a refund",
        processes.run("adk-longrun", "jobs"),
    )
    assert "one of: approve, deny" in processes.run("adk-longrun", "resolve", job_id, "ok", code=1)
    processes.run("adk-longrun", "resolve", job_id, "approve")
    chat.shows("I have refunded $34.50").type("exit")
    chat.finish()


def test_cancel_show_and_prune(processes):
    assert "no job store" in processes.run("adk-longrun", "show", "job-x", code=1)
    agent = processes.agents() / "export_agent"
    failed = processes.run("adk", "run", agent, "export_data export_type=csv table=\x1b[2J")
    shown = processes.run("adk-longrun", "show", re.search(r"job-\w+", failed)[0])
    assert re.search(r"(?s)queued.*running.*failed.*Traceback.*The tables are: airports", shown)
    assert "\x1b" not in shown + failed

    export = processes.start(
        "adk", "run", agent, "Export my data to CSV", EXPORT_ROWS_PER_SECOND="100"
    )
    export.shows("has started")
    processes.start("adk-longrun", "jobs", "--watch").shows("running", times=2)
    processes.run("adk-longrun", "cancel", processes.jobs()[-1]["job_id"])
    assert "export is cancelled" in export.finish()
    assert not list(Path("exports").glob("*"))
    assert "--older-than" in processes.run("adk-longrun", "prune", "--older-than", "7", code=2)
    assert "Deleted 2 jobs" in processes.run("adk-longrun", "prune", "--older-than", "0")


def test_piped_chat_prints_plain_lines_and_a_session_can_be_reopened(processes):
    command = ["adk-longrun", "chat", processes.agents() / "export_agent", "--session-id", "mine"]
    for line in ("Export my data to CSV", "status"):
        chat = processes.start(*command, **QUICK)
        chat.type(line)
        output = chat.finish()
        assert ("28," in output, "\x1b" in output, "Traceback" in output) == (True, False, False)


def test_chat_on_a_terminal_answers_a_question_in_the_middle_of_an_export(processes, tmp_path):
    def tmux(*args):
        command = [need("tmux"), "-u", "-S", "tmux.socket", *args]
        return subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout

    def screen_shows(pattern):
        return until(lambda: re.search(pattern, tmux("capture-pane", "-p", "-J"), re.DOTALL))

    chat = [BIN / "adk-longrun", "chat", processes.agents() / "export_agent"]
    tmux("new-session", "-d", "-x", "140", "-y", "40", "env", "EXPORT_ROWS_PER_SECOND=2500", *chat)
    try:
        screen_shows("Chatting with export_agent.*>")
        tmux("send-keys", "Export my data to CSV", "Enter")
        screen_shows(r"export_data job-\w+ █+░+ +\d+%")
        tmux("send-keys", "How is it going?", "Enter")
        screen_shows(
            r"> How is it going\?\s+\[export_agent\]: The CSV export is at \d+%.*export is done"
        )
    finally:
        tmux("kill-server")


def test_init_from_a_wheel_overwrites_nothing_and_its_agents_run(processes):
    processes.run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", ROOT)
    processes.run(sys.executable, "-m", "zipfile", "-e", *Path("dist").glob("*.whl"), "site")
    assert [path.name for path in Path("site").iterdir() if path.suffix != ".dist-info"] == [
        "adk_longrun"
    ]
    assert Path("site/adk_longrun/py.typed").exists()
    assert not list(Path("site").rglob(".adk"))

    wheel = {"PYTHONPATH": str(Path("site").absolute()), "PYTHON_DOTENV_DISABLED": "0", **QUICK}
    Path("mine/build_agent").mkdir(parents=True)
    assert "kept    mine/build_agent" in processes.run(
        "adk-longrun", "init", "mine", cold=True, **wheel
    )
    assert not list(Path("mine/build_agent").iterdir())
    Path("mine/.env.example").rename("mine/.env")
    assert "export is done" in processes.run(
        "adk", "run", "mine/export_agent", "Export my data to CSV", cold=True, **wheel
    )
