"""Puts a reply together, so that names and logs show as the text that they are."""

import re

from google.genai import types

from ._rules import Reply, call

FENCED = re.compile(r"^(`{3,}).*?^\1$", re.MULTILINE | re.DOTALL)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MARKDOWN = re.compile(r"[\\`*<\[]|^[#>]", re.MULTILINE)


def compose(*pieces: Reply | None) -> list[types.Part]:
    """One reply: the texts as paragraphs and then the calls, each of them once.

    A string is shown as it is, whatever Markdown it holds. A `Part` is left alone.
    """
    groups = ([each] if isinstance(each, str | types.Part) else each or () for each in pieces)
    texts: list[str | None] = []
    calls: dict[str, types.Part] = {}
    for item in (each for group in groups for each in group):
        if isinstance(item, str):
            texts.append(escaped(item))
        elif item.function_call:
            calls[repr(item.function_call)] = item
        else:
            texts.append(item.text)
    for key, item in list(calls.items()):
        # `ask_user` ends the turn, which would leave the other calls' responses unread.
        if len(calls) > 1 and item.function_call and item.function_call.name == "ask_user":
            texts.append((item.function_call.args or {})["question"])
            del calls[key]
    text = _CONTROL.sub("", "\n\n".join(dict.fromkeys(filter(None, texts))))
    return [*([types.Part(text=text)] if text else []), *calls.values()]


def conclude(reply: Reply | None, *steps: Reply | None) -> list[types.Part]:
    """The reply and the first of the steps that there is, unless the reply makes a call itself."""
    parts = compose(reply)
    has_call = any(part.function_call for part in parts)
    return parts if has_call else compose(parts, next(filter(None, steps), None))


def ask(question: str) -> types.Part:
    """A question that gives the user the turn, even while jobs run. The agent needs `JobTools`."""
    return call("ask_user", question=compose(question)[0].text)


def escaped(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", _CONTROL.sub("", text))


def fenced(text: str) -> types.Part:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", _CONTROL.sub("", text)))])
    return types.Part(text=f"{fence}text\n{text.rstrip()}\n{fence}")
