"""`python -m benchmarks [NAME ...] [--write]`: run the benchmarks and print their tables."""

import argparse
import os
import platform
import re
import sys
import time
from importlib.metadata import version

from .apart import ROOT, apart

ALL = [
    "model_calls.run",
    "long_waits.run",
    "usual_time.run",
    "loops.calls",
    "prompts.cache",
    "prompts.additions",
    "peer.run",
    "temporal.run",
    "latency.run",
    "worker.result",
    "worker.idle",
    "takeover.run",
    "limits.fairness",
    "limits.rate",
    "loops.cpu",
    "tenfold.run",
    "scale.run",
    "parked.run",
    "streams.run",
    "capacity.run",
    "overhead.quick_call",
    "overhead.report",
]


def measure(name):
    print(f"Running {name} ...", end=" ", file=sys.stderr, flush=True)
    began = time.monotonic()
    results = apart(name)
    print(f"{time.monotonic() - began:.0f} s", file=sys.stderr)
    for each in results:
        if "measure" in each:
            print(f"  {each['measure']}: {each['result']}", file=sys.stderr)
    return results


def table(rows):
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def calls_cell(count, characters):
    return f"{count:,} ({characters / 1000:,.0f}k)"


def render(rows, calls):
    versions = ", ".join(f"{name} {version(name)}" for name in ("google-adk", "dbos"))
    machine = f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}"
    parts = [f"Measured on {machine}, with Python {platform.python_version()}, {versions}."]
    if calls:
        cells = [
            [way, *(calls_cell(*each) if each else "not run" for each in lengths.values())]
            for way, lengths in calls.items()
        ]
        parts.append(
            "Model calls for one job, and in brackets the characters in all their prompts:"
        )
        parts.append(table([["Way of waiting", *next(iter(calls.values()))], *cells]))
    verdicts = {True: "met", False: "**missed**", None: ""}
    cells = [[r["measure"], r["result"], r["target"], verdicts[r["met"]]] for r in rows]
    parts.append(table([["Measure", "Result", "Target", "Verdict"], *cells]))
    return "\n\n".join(parts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"part of: {', '.join(ALL)}")
    parser.add_argument("--write", action="store_true", help="update docs/benchmarks.md")
    options = parser.parse_args()
    for name in list(os.environ):
        if re.match(r"(GOOGLE|GEMINI|MODEL|LONGRUN|EXPORT)_", name):
            del os.environ[name]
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


main()
