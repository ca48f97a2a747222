"""`python -m benchmarks [NAME ...] [--write]`: run the benchmarks and print their tables."""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[1]
ALL = [
    "model_calls.run",
    "latency.run",
    "other_process.sqlite",
    "other_process.postgresql",
    "takeover.run",
    "scale.run",
    "overhead.report",
    "overhead.export",
    "overhead.start_up",
]
SETTINGS = re.compile(r"(GOOGLE|GEMINI|MODEL|LONGRUN|EXPORT)_")


def measure(name):
    print(f"Running {name} ...", file=sys.stderr)
    script = f"import json, benchmarks.{name.split('.')[0]}; print(json.dumps(benchmarks.{name}()))"
    env = {key: value for key, value in os.environ.items() if not SETTINGS.match(key)}
    env.update(PYTHONPATH=str(ROOT), PYTHON_DOTENV_DISABLED="1", PYTHONWARNINGS="ignore")
    with tempfile.TemporaryDirectory() as folder:
        return json.loads(
            subprocess.check_output([sys.executable, "-c", script], cwd=folder, env=env)
        )


def table(rows):
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def render(rows, calls):
    versions = ", ".join(f"{name} {version(name)}" for name in ("google-adk", "dbos"))
    machine = f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}"
    parts = [f"Measured on {machine}, with Python {platform.python_version()}, {versions}."]
    cells = [
        [r["measure"], r["result"], r["target"], "met" if r["met"] else "**missed**"] for r in rows
    ]
    parts.append(table([["Measure", "Result", "Target", "Verdict"], *cells]))
    if calls:
        cells = [
            [way, *(f"{count:,} ({size / 1000:,.0f}k)" for count, size in lengths.values())]
            for way, lengths in calls.items()
        ]
        parts.append(
            "Model calls for one job, and in brackets the characters in all their prompts:"
        )
        parts.append(table([["Way of waiting", *next(iter(calls.values()))], *cells]))
    return "\n\n".join(parts)


def plot(calls, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.8), layout="constrained")
    axes = figure.subplots()
    ways = [way.replace("`", "") for way in calls]
    colours = ["#1a73e8" if way.startswith("adk") else "#9aa0a6" for way in ways]
    bars = axes.barh(ways, [lengths["10 min"][0] for lengths in calls.values()], color=colours)
    axes.bar_label(bars, padding=3)
    axes.invert_yaxis()
    axes.set_xlabel("Model calls for one 10-minute job (fewer is better)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110, metadata={"Software": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"part of: {', '.join(ALL)}")
    parser.add_argument(
        "--write", action="store_true", help="update docs/benchmarks.md and its plot"
    )
    options = parser.parse_args()
    chosen = [name for name in ALL if not options.names or any(n in name for n in options.names)]
    if not chosen or (options.write and chosen != ALL):
        parser.error("name a benchmark that exists, or none with --write")
    results = [each for name in chosen for each in measure(name)]
    calls = next((each["calls"] for each in results if "calls" in each), None)
    print(text := render([each for each in results if "measure" in each], calls))
    if options.write:
        page = ROOT / "docs" / "benchmarks.md"
        block = r"(?s)(?<=## Results\n\n).*?(?=\n\n## )"
        page.write_text(re.sub(block, lambda _: text, page.read_text()))
        plot(calls, ROOT / "docs" / "model-calls.png")


main()
