"""Roman numerals: the small project that build_agent builds."""

VALUES = (1000, 900, 500, 400, 100, 90, 50, 40, 10, 9, 5, 4, 1)
SYMBOLS = ("M", "CM", "D", "CD", "C", "XC", "L", "XL", "X", "IX", "V", "IV", "I")


def to_roman(number: int) -> str:
    numeral = ""
    for value, symbol in zip(VALUES, SYMBOLS, strict=True):
        count, number = divmod(number, value)
        numeral += symbol * count
    return numeral
