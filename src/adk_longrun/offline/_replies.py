"""Puts a reply together, so that names and logs show as the text that they are.

A backslash would protect text from Markdown, but a terminal would show it. So text that Markdown
would change is set as code.
"""

import re
from collections.abc import Sequence
from typing import Any

from google.genai import types

from ._syntax import Command, write

Reply = str | types.Part | Sequence[str | types.Part]

#: The key, in a part's and then in an event's metadata, of the messages that a page may offer.
BUTTONS = "longrun_buttons"
#: Every question ends with a line that begins so.
SAY = "Say "
#: The last line of an offer, and of a question for an argument. Both hold their commands, so
#: that what an answer runs is what the user has read.
OFFER = re.compile(r"Say yes to run (?P<ticks>`+)(?P<commands>.+)(?P=ticks), or no\.")
ARGUMENT = re.compile(
    r"Say the `(?P<argument>[\w.-]+)` for (?P<ticks>`+)(?P<commands>.+)(?P=ticks), or no\."
)

_FENCED = re.compile(r"^(`{3,})text\n.*?^\1$", re.MULTILINE | re.DOTALL)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MARKDOWN = re.compile(r"[\\`*<\[~]|&#?\w+;|(?<![^\W_])_|_(?![^\W_])|^[#>]")


def call(name: str, /, **args: Any) -> types.Part:
    """A function call, as a reply or part of one."""
    return types.Part(function_call=types.FunctionCall(name=name, args=args))


def ask(question: str, choices: Sequence[str] = ()) -> types.Part:
    """A question that gives the user the turn, even while jobs run. The agent needs `JobTools`."""
    return question_of([question], choices)


def offer(question: str, *commands: Command) -> types.Part:
    """A question for `Commands`, which runs these commands if the next message is a plain yes."""
    line = markdown(f"Say yes to run {code(write(commands))}, or no.")
    return question_of([question, line], ["yes", "no"])


def question_of(pieces: Reply, choices: Sequence[str]) -> types.Part:
    return with_buttons(call("ask_user", question=text_of(compose(pieces))), choices)


def compose(*pieces: Reply | None) -> list[types.Part]:
    """One reply: the texts as paragraphs and then the calls.

    A string is shown as it is, whatever Markdown it holds. A `Part` is left alone.
    """
    texts: list[str] = []
    calls: list[types.Part] = []
    buttons: list[str] = []
    for item in (each for piece in pieces if piece for each in items_of(piece)):
        if isinstance(item, str):
            texts.append(literal(item))
            continue
        buttons = buttons_of([item]) or buttons
        if not item.function_call:
            texts.append(item.text or "")
        elif item not in calls:
            calls.append(item)
    if len(calls) > 1:  # `ask_user` ends the turn, and would leave the others' responses unread.
        texts += [words_of(each) for each in calls if is_question(each)]
        calls = [each for each in calls if not is_question(each)]
    text = _CONTROL.sub("", "\n\n".join(filter(None, texts)))
    return [with_buttons(markdown(text), buttons), *calls] if text else calls


def items_of(reply: Reply) -> Sequence[str | types.Part]:
    return [reply] if isinstance(reply, str | types.Part) else reply


def text_of(parts: Sequence[types.Part]) -> str:
    return "\n\n".join(part.text for part in parts if part.text)


def is_question(part: types.Part) -> bool:
    return bool(part.function_call and part.function_call.name == "ask_user")


def words_of(question: types.Part) -> str:
    return str(((question.function_call and question.function_call.args) or {})["question"])


def last_question(said: str) -> str:
    """The last line of the last question in what the model has said."""
    lines = _FENCED.sub("", said).split("\n")
    return next((line for line in reversed(lines) if line.startswith(SAY)), "")


def with_buttons(part: types.Part, messages: Sequence[str]) -> types.Part:
    if not messages:
        return part
    return part.model_copy(update={"part_metadata": {BUTTONS: list(messages)}})


def buttons_of(parts: Sequence[types.Part]) -> list[str]:
    found = [(part.part_metadata or {}).get(BUTTONS) for part in parts]
    return next(filter(None, reversed(found)), [])


def markdown(text: str) -> types.Part:
    return types.Part(text=text)


def literal(text: str) -> str:
    """The text, with each word that Markdown would change set as code."""

    def protected(word: re.Match[str]) -> str:
        if not _MARKDOWN.search(word[0]):
            return word[0]
        before, core, behind = word[0].partition(word[0].lstrip('"(').rstrip('"),.:'))
        return f"{before}{code(core)}{behind}"

    return re.sub(r"\S+", protected, _CONTROL.sub("", text))


def code(text: str) -> str:
    ticks = _ticks(text, 1)
    return f"{ticks} {text} {ticks}" if "`" in text else f"{ticks}{text}{ticks}"


def fenced(text: str) -> types.Part:
    text = _CONTROL.sub("", text).rstrip()
    ticks = _ticks(text, 3)
    return markdown(f"{ticks}text\n{text}\n{ticks}")


def after(words: str, text: str) -> list[str | types.Part]:
    """Our words followed by somebody else's text, so that their text never begins a line."""
    words = " ".join(words.split())
    if re.search(r"[\n\t]| {2}", text.strip()):
        return [words, fenced(text)]
    return [f"{words} {text.strip()}".strip()]


def _ticks(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
