"""Finds the command nearest to a message. It is only offered, so a wrong guess does no harm."""

import difflib
import itertools
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from ._arguments import Tools
from ._phrases import Phrase
from ._situation import Situation, job_starts
from ._syntax import QUOTED, Command, Mistake, plain, quote

_COMMON = re.compile(
    r"a|an|the|my|me|i|it|is|are|to|of|for|in|on|as|at|and|or|you|can|do|this|that|with|please|s|t"
)
_STOP = re.compile(r"(?i)\b(cancel|stop|abort|kill|halt|never ?mind|do not|don['\u2019]?t)\b")
_PROGRESS = re.compile(
    r"(?i)\b(status|progress|done|finished|ready|going)\W*(yet\W*)?$|^(did|has|where)\b"
)
_EXCLUSION = re.compile(
    r"(?i)\b(except|excluding|without|but|not|don['\u2019]?t|instead|rather than)\b"
)
_LONGEST_MESSAGE = 500
_MOST_CALLS = 6


def nearest(
    now: Situation,
    tools: Tools,
    offered: Sequence[str],
    phrases: Sequence[Phrase],
    names: Collection[str],
) -> list[Command]:
    """`offered` are the tools that may be guessed, and `names` all that a phrase may mean."""
    has_jobs = bool(job_starts(now.calls))
    is_busy = bool(now.open_jobs())
    whole = " ".join(now.said[:_LONGEST_MESSAGE].split())
    if _STOP.match(plain(whole)) or (is_busy and _STOP.search(whole)):
        return [Command("cancel", {})]
    if has_jobs and _PROGRESS.search(whole):
        return [Command("status", {})]
    message = _EXCLUSION.split(whole)[0]
    said = _words(message)
    scores = {name: 2 * _overlap(said, {name}) for name in ("help", "status", "cancel")}
    for tool in offered:
        wordings = [
            _words(each.fixed_words)
            for each in phrases
            if tool in (command.name for command in each.commands(names))
        ]
        description = _words(tools.descriptions[tool].split(".")[0])
        scores[tool] = 1.5 * _overlap(said, _words(tool)) + 0.5 * _overlap(said, description)
        scores[tool] += 2 * max((_overlap(said, each) for each in wordings), default=0)
        scores[tool] += 0.3 * any(_known(message, tools, tool, n) for n in tools.arguments(tool))
    # An agent whose one tool takes any text, such as a question, is offered the whole message.
    if len(offered) == 1 and len(whole.split()) > 2:
        [tool] = offered
        if [tools.is_free(tool, name) for name in tools.arguments(tool)] == [True]:
            return _filled(whole, tools, tool)
    best = max(scores, key=lambda name: scores[name])
    return _filled(message, tools, best) if scores[best] else []


def _words(text: str) -> set[str]:
    return {word for word in re.findall(r"[^\W_]+", text.lower()) if not _COMMON.fullmatch(word)}


def _overlap(said: set[str], known: set[str]) -> float:
    """The share of the known words that were said, allowing for typing errors."""
    found = [word for word in known if difflib.get_close_matches(word, said, 1, cutoff=0.8)]
    return len(found) / len(known) if known else 0


def _known(message: str, tools: Tools, tool: str, name: str) -> list[str]:
    """The values for an argument that the message holds, by name or as one of its choices."""
    named = re.search(rf"\b{re.escape(name)}\s*[=:]\s*({QUOTED}|[^\s;,]+)", message)
    if named:
        return [named[1]]
    pattern = tools.pattern(name)
    if pattern:
        return [found[0] for found in pattern.finditer(message)]
    choices = tools.choices(tool, name)
    return [quote(c) for c in choices if re.search(rf"(?i)(?<!\w){re.escape(c)}(?!\w)", message)]


def _filled(message: str, tools: Tools, tool: str) -> list[Command]:
    """One command for each combination of the values that the message holds."""
    numbers = re.findall(r"(?<![\w.])-?\d+(?:\.\d+)?(?!\w)", message)
    texts = re.findall(rf"(?<!\w)(?:{QUOTED})", message)
    free = [name for name in tools.required(tool) if tools.is_free(tool, name)]
    values: dict[str, list[Any]] = {}
    for name in tools.arguments(tool):
        typed = _known(message, tools, tool, name)
        if not typed and numbers and tools.kinds(tool, name) & {"integer", "number"}:
            typed = [numbers.pop(0)]
        elif not typed and name in free and texts:
            typed = [texts.pop(0)]
        elif not typed and [name] == free:
            first, _, rest = message.partition(" ")
            typed = [quote(rest if rest and _overlap(_words(first), _words(tool)) else message)]
        for each in dict.fromkeys(typed):
            with suppress(Mistake):
                value = tools.strict_value(tool, name, each)
                values.setdefault(name, []).append(value)
    combinations = itertools.islice(itertools.product(*values.values()), _MOST_CALLS)
    return [Command(tool, dict(zip(values, each, strict=True))) for each in combinations]
