"""Follows docs/tutorial.md: saves its files, makes its edits, and runs its commands."""

import re
import shlex
import signal
from pathlib import Path

import pytest
from support.processes import ROOT

PARTS = re.split(r"(?m)^## (?=\d)", (ROOT / "docs/tutorial.md").read_text())[1:]
AGENT = Path("agents/reporter/agent.py")


def blocks(text, languages):
    return re.findall(rf"(?ms)^```({languages})\n(.*?)^```", text)


def save_file(code):
    path = Path(code.splitlines()[0].removeprefix("# "))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(code)


def edit_agent(diff):
    lines = diff.splitlines(keepends=True)
    old = "".join(line[1:] for line in lines if line.startswith("-"))
    new = "".join(line[1:] for line in lines if line.startswith("+"))
    assert AGENT.read_text().count(old) == 1
    AGENT.write_text(AGENT.read_text().replace(old, new))


def pattern_of(lines):
    """Matches these lines in order, whatever the jobs' ids, the times and the columns' widths."""
    # On a busy machine, a job can end before its progress is shown.
    certain = [line for line in lines if not re.search(r"[25][05]%", line)]
    words = re.sub(r"job-\w+|\d+ s\b", " ", " ".join(certain)).split()
    return "(?s)" + ".*?".join(map(re.escape, words))


def run_command(command, expected, processes):
    words = shlex.split(command)
    settings = {}
    while "=" in words[0]:
        name, value = words.pop(0).split("=")
        settings[name] = value
    process = processes.start(*words, **settings)
    if "worker" in words:  # It stays running, as in a second terminal.
        process.shows(expected[-1])
    elif expected[-1] == "^C":
        process.shows(expected[-2])
        process.send_signal(signal.SIGINT)
        process.wait()
    else:
        assert re.search(pattern_of(expected), process.finish()), process.output
    assert "Traceback" not in process.output
    return process.output


def follow(number, processes):
    """Writes the code up to this part, and gives what each of this part's commands prints."""
    for language, code in blocks("".join(PARTS[:number]), "python|diff"):
        if language == "python":
            save_file(code)
        else:
            edit_agent(code)
    outputs = []
    for _, console in blocks(PARTS[number - 1], "console"):
        for entry in re.split(r"(?m)^\$ ", console)[1:]:
            command, *expected = entry.splitlines()
            outputs.append(run_command(command, expected, processes))
    return outputs


def test_each_part_has_a_test():
    assert len(PARTS) == 8


def test_the_ordinary_agent_starts_no_job(processes):
    [output] = follow(1, processes)
    assert "job" not in output


@pytest.mark.parametrize("number", [2, 3, 6], ids=["background", "progress", "test"])
def test_a_part_prints_what_the_page_shows(number, processes):
    assert follow(number, processes)


def test_a_restart_does_not_repeat_a_finished_chapter(processes):
    _, after_restart = follow(4, processes)
    assert "Writing chapter 1" not in after_restart


def test_an_answer_repeats_no_chapter(processes):
    _, after_answer = follow(5, processes)
    assert "Writing chapter" not in after_answer


def test_the_second_report_waits_for_the_first(processes):
    [output] = follow(7, processes)
    assert "on wasps" not in output.partition("Writing chapter 4 on moths")[0]


def test_the_worker_writes_the_chapters(processes):
    _, agent_output, _ = follow(8, processes)
    assert "Writing chapter" not in agent_output
    assert "Writing chapter 4 on flies" in processes.started[0].output
