"""Runs the samples' eval sets in `adk eval`, on the model that .env or the environment names."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dotenv import dotenv_values

ROOT = Path(__file__).resolve().parents[1]
MODEL_SETTINGS = ("GOOGLE_", "GEMINI_", "MODEL_")
TIMEOUT_SECONDS = 600


def environment(offline: bool) -> dict[str, str]:
    """The user's model, but none of their settings for the samples, such as a real database."""
    given = {**dotenv_values(ROOT / ".env", encoding="utf-8-sig"), **os.environ}
    samples = dotenv_values(ROOT / ".env.example")

    def is_kept(name: str) -> bool:
        return not offline if name.startswith(MODEL_SETTINGS) else name not in samples

    kept = {name: value or "" for name, value in given.items() if is_kept(name)}
    kept.pop("PYTHONDONTWRITEBYTECODE", None)  # Or every set would compile ADK anew.
    return {**kept, "PYTHON_DOTENV_DISABLED": "1"}


def settings(eval_set: Path) -> dict[str, str]:
    """What a set needs, such as a service that is down. ADK ignores this key."""
    return json.loads(eval_set.read_text(encoding="utf-8")).get("settings", {})


def passes(eval_set: Path, env: dict[str, str]) -> bool:
    """Each set gets a new copy of its sample, so no order has been refunded yet."""
    with tempfile.TemporaryDirectory() as folder:
        sample = Path(folder, eval_set.parent.name)
        shutil.copytree(eval_set.parent, sample, ignore=shutil.ignore_patterns(".*"))
        command = [sys.executable, "-m", "google.adk.cli", "eval", sample, sample / eval_set.name]
        try:
            run = subprocess.run(
                [*command, "--print_detailed_results", "--log_level", "warning"],
                cwd=folder,
                env=env | settings(eval_set),
                capture_output=True,
                text=True,
                timeout=TIMEOUT_SECONDS,
            )
        except subprocess.TimeoutExpired:
            print(f"FAILED {eval_set.relative_to(ROOT)}: no end in {TIMEOUT_SECONDS} s", flush=True)
            return False
    verdict = f"{run.stderr}{run.stdout}\nFAILED" if run.returncode else "passed"
    print(f"{verdict} {eval_set.relative_to(ROOT)}", flush=True)
    return run.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default="", help="part of a set's path, such as support")
    parser.add_argument("--offline", action="store_true", help="use the rules, even with a key")
    parser.add_argument("--jobs", type=int, default=4, help="how many sets run at once")
    options = parser.parse_args()
    every = sorted(ROOT.glob("agents/*/*.evalset.json"))
    chosen = [each for each in every if options.name in each.relative_to(ROOT).as_posix()]
    if not chosen:
        parser.error(f"no eval set has {options.name!r} in its path")
    chosen.sort(key=lambda each: "slow" not in each.name)  # The others run while these wait.
    env = environment(options.offline)
    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(lambda each: passes(each, env), chosen))
    print(f"{sum(results)} of {len(results)} eval sets passed.")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
