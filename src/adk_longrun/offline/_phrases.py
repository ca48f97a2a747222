"""Phrases: whole sentences that stand for commands, such as "Export my data to {export_type}"."""

import re
from collections.abc import Callable, Collection
from typing import Any

from google.genai import types

from ._arguments import Tools
from ._syntax import Command, Mistake, is_quoted, parse, plain, quote, unquote

#: Commands, or a function of the slots' words that gives a call.
Meaning = str | Callable[..., types.Part]

_SLOT = re.compile(r"\{(\w+)(\.\.\.)?(?:=([^{}]*))?\}")
_LONGEST_MESSAGE = 2000


class WrongValue(Exception):
    """The message is a phrase but for one word, which its argument does not take."""

    def __init__(self, mistake: Mistake, argument: str, commands: list[Command]) -> None:
        super().__init__(str(mistake))
        self.argument = argument
        #: The commands, without that argument.
        self.commands = commands


class Phrase:
    def __init__(self, text: str, meaning: Meaning) -> None:
        self.meaning = meaning
        #: As the user is shown it, with an example in each slot that has one.
        self.example = _SLOT.sub(lambda slot: slot[3] or f"{{{slot[1]}}}", text)
        self.fixed_words = _SLOT.sub(" ", text)
        #: The example of each slot that has one.
        self.slots = {slot[1]: slot[3] for slot in _SLOT.finditer(text) if slot[3]}
        self._takes_sentences = {slot[1] for slot in _SLOT.finditer(text) if slot[2]}
        pieces = re.split(r"\{(\w+)\}", plain(_SLOT.sub(r"{\1}", text)))
        pattern = ""
        for number, piece in enumerate(pieces):
            if number % 2:
                pattern += rf"(?P<{piece}>\S(?:.*?\S)??)"
            else:
                pattern += r"\s+".join(map(re.escape, re.split(r"\s+", piece)))
        self._pattern = re.compile(pattern.replace("'", "['\u2019]"), re.IGNORECASE)

    def read(self, message: str, tools: Tools, names: Collection[str]) -> list[Command] | None:
        """The commands, if the whole message is this phrase."""
        found = len(message) <= _LONGEST_MESSAGE and self._pattern.fullmatch(plain(message))
        if not found:
            return None
        slots = found.groupdict()
        if isinstance(self.meaning, str):
            return self._filled(slots, tools, names)
        if not all(self._is_one_value(name, words) for name, words in slots.items()):
            return None
        try:
            made = self.meaning(**{name: unquote(words) for name, words in slots.items()})
        except (ValueError, KeyError):
            return None
        assert made.function_call is not None, "A phrase's function must return a call(...)."
        return [Command(made.function_call.name or "", made.function_call.args or {})]

    def commands(self, names: Collection[str]) -> list[Command]:
        """The meaning, with its values as they were written."""
        commands = parse(self.meaning, names) if isinstance(self.meaning, str) else []
        if commands is None:
            raise ValueError(f"{self.example!r} means {self.meaning!r}, which is no command.")
        return commands

    def _filled(
        self, slots: dict[str, str], tools: Tools, names: Collection[str]
    ) -> list[Command] | None:
        """A slot that the meaning does not mention is an argument of each of its commands."""
        unmentioned = {name: f"{{{name}}}" for name in slots}
        unmentioned = {k: v for k, v in unmentioned.items() if v not in str(self.meaning)}
        commands = []
        wrong: list[tuple[Mistake, str]] = []
        for tool, written in self.commands(names):
            args: dict[str, Any] = {}
            for name, template in (written | unmentioned).items():
                used = [slot[1] for slot in _SLOT.finditer(template) if slot[1] in slots]
                if not used:
                    args |= tools.typed(Command(tool, {name: template})).args
                    continue
                is_one_value = all(self._is_one_value(each, slots[each]) for each in used)
                if not is_one_value and not tools.choices(tool, name):
                    return None
                text = _SLOT.sub(lambda slot: unquote(slots[slot[1]]), unquote(template))
                is_list = "array" in tools.kinds(tool, name)
                try:
                    args[name] = tools.strict_value(tool, name, text if is_list else quote(text))
                except Mistake as mistake:
                    if not is_one_value:
                        return None
                    wrong.append((mistake, name))
            commands.append(Command(tool, args))
        if wrong:
            raise WrongValue(*wrong[0], commands)
        return commands

    def _is_one_value(self, slot: str, words: str) -> bool:
        return slot in self._takes_sentences or is_quoted(words) or len(words.split()) == 1
