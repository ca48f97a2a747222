import unittest

from roman import to_roman


class RomanTest(unittest.TestCase):
    def test_subtracts_where_the_romans_did(self):
        assert to_roman(1994) == "MCMXCIV"

    def test_no_two_numbers_share_a_numeral(self):
        assert len({to_roman(number) for number in range(1, 4000)}) == 3999
