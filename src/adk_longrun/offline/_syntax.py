"""Reads and writes commands, such as `export_data export_type=csv table="Order Details"`."""

import json
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

# A backslash is an ordinary character, as in a Windows path. A quote is doubled inside quotes.
QUOTED = r""""(?:[^"]|"")*"|'(?:[^']|'')*'|“[^”]*”"""
ITEM = re.compile(rf"""{QUOTED}|[^\s;,"'“][^\s;,]*""")
_END = r"(?=[\s;,]|$)"
_VALUE = re.compile(
    rf"""\[(?:[^\]\[])*\]{_END}|(?:{ITEM.pattern})(?:,\s*(?![\w-]+=)(?:{ITEM.pattern}))*{_END}"""
)
_NAME = re.compile(r"\s*([\w.-]+)(?=[\s;]|$)")
_KEY = re.compile(r"[\s,]+([\w.-]+)\s*=\s*")
_SEPARATOR = re.compile(r"\s*(?:;\s*|$)")
_BARE = re.compile(r"""[^\s;,"'“\[{][^\s;,]*""")


class Command(NamedTuple):
    """A tool's name and its arguments."""

    name: str
    args: dict[str, Any]


class Mistake(Exception):
    """What is wrong with a command, in words for the user."""

    def __init__(self, message: str, command: str | None = None) -> None:
        super().__init__(message)
        #: The command whose usage would help.
        self.command = command


def parse(text: str, names: Collection[str]) -> list[Command] | None:
    """The commands, with each value still as it was typed. None if the text is no command."""
    by_lower_case = {name.lower(): name for name in names}
    commands: list[Command] = []
    at = 0
    while at < len(text) or not commands:
        word = _NAME.match(text, at)
        name = word and (word[1] if word[1] in names else by_lower_case.get(word[1].lower()))
        if not (word and name):
            if any(each.args for each in commands):
                raise Mistake(f'"{text[at : at + 40]}" is not a command.')
            return None
        args, at = _arguments(text, word.end(), name)
        commands.append(Command(name, args))
        separator = _SEPARATOR.match(text, at)
        if not separator:
            if any(each.args for each in commands):
                raise Mistake(
                    f'I cannot read "{text[at : at + 40].strip()}". Write each argument as '
                    "name=value, and put a value that has spaces in quotes.",
                    name,
                )
            return None
        at = separator.end()
    return commands


def _arguments(text: str, at: int, command: str) -> tuple[dict[str, str], int]:
    args: dict[str, str] = {}
    while key := _KEY.match(text, at):
        at = _end_of_value(text, key.end())
        value = text[key.end() : at]
        if not value or (key[0][-1].isspace() and re.match(r"[\w-]+=", value)):
            raise Mistake(f"{key[1]} has no value, or its quotes are not closed.", command)
        if key[1] in args:
            raise Mistake(f"{key[1]} is given twice.", command)
        args[key[1]] = value
    return args, at


def _end_of_value(text: str, at: int) -> int:
    if text.startswith(("[", "{"), at):
        with suppress(ValueError, RecursionError):
            end = json.JSONDecoder().raw_decode(text, at)[1]
            if re.match(_END, text[end : end + 1]):
                return end
    value = _VALUE.match(text, at)
    return value.end() if value else at


def is_quoted(typed: str) -> bool:
    return bool(re.fullmatch(QUOTED, typed))


def unquote(typed: str) -> str:
    if not is_quoted(typed):
        return typed
    return typed[1:-1].replace(typed[0] * 2, typed[0])


def quote(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def write(commands: Iterable[Command]) -> str:
    """The text that gives these commands."""
    lines = []
    for name, args in commands:
        given = [f"{key}={_written(value)}" for key, value in args.items() if value is not None]
        lines.append(" ".join([name, *given]))
    return "; ".join(lines)


def _written(value: Any) -> str:
    if not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    with suppress(ValueError):
        json.loads(value)
        return quote(value)  # Or it would be read as a number, or as true.
    return value if _BARE.fullmatch(value) else quote(value)


def plain(message: str) -> str:
    """A message without what never changes its meaning: spacing, end punctuation and "please"."""
    text = message.strip().rstrip(".!?… \t\r\n")
    text = re.sub(r"(?i)^please\b[\s,]+", "", text)
    if text.lower().endswith("please") and re.fullmatch(r"[\s,]", text[-7:-6]):
        text = text[:-6].rstrip(", \t\r\n")
    return text


def choice_in(message: str, choices: Iterable[str]) -> str | None:
    """The one choice that the whole message is."""
    choices = list(choices)
    for text in (message.strip(), unquote(plain(message))):
        alike = [each for each in choices if _folded(each) == _folded(text)]
        if text in choices or len(alike) == 1:
            return text if text in choices else alike[0]
    return None


def yes_or_no(message: str) -> bool | None:
    """A mere "ok" is neither, since it may mean only that the user has read the last reply."""
    text = _folded(plain(message)).replace(",", "")
    if text in ("yes", "y", "yeah", "yep"):
        return True
    if text in ("no", "n", "nope", "no thanks", "no thank you"):
        return False
    return None


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())
