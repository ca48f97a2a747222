"""This test fails on purpose, to give the `broken` target a real failure to report."""

import unittest

from roman import to_roman


class ClockFaceTest(unittest.TestCase):
    def test_four_is_written_as_on_a_clock(self):
        assert to_roman(4) == "IIII", f"expected IIII, got {to_roman(4)}"
