"""Measures the conversion for six seconds, which gives the `release` target a log to watch."""

import time

from roman import to_roman

for number in (1, 14, 90, 444, 1994, 3888):
    count, until = 0, time.monotonic() + 1
    while time.monotonic() < until:
        numeral = to_roman(number)
        count += 1
    print(f"{number} = {numeral}: {count:,} conversions a second", flush=True)
