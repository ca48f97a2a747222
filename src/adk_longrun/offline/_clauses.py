"""Reads the user's message as clauses, and takes for a request only what clearly is one.

A clear request begins with its verb or with a wish, and holds no word that is unknown. So a wording
that nobody foresaw leads to a question, and never to an action.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from . import _words as english
from ._situation import Situation

Mood = Literal["request", "unclear", "refusal", "question", "thanks", "remark"]

#: A longer message is no command, and is not read.
MAX_MESSAGE_CHARS = 4000

_WORD = r"\$?\w+(?:['.-]\w+)*|[.!?;\n,:&()]|(?<=\s)-(?=\s)"
_FENCED = re.compile(r"^(`{3,}).*?^\1$", re.MULTILINE | re.DOTALL)
_OFFER = re.compile(r"(?:\b(which)\b[^.?\n]* )?\bshall i (.+?)\?(?=\s|$)", re.IGNORECASE)
_TYPOGRAPHY = str.maketrans({"\u2019": "'", "\u2014": ",", "\u2013": ",", "\u2026": ","})


@dataclass
class Clause:
    """One part of a message."""

    #: Only a `request` may be acted on. An `unclear` one may be meant so: ask first.
    mood: Mood
    #: A key of `verbs`, or "cancel".
    verb: str | None = None
    #: The names that it holds, spelled as they were given to `understand`.
    names: list[str] = field(default_factory=list)
    #: Its words, in lower case.
    words: list[str] = field(default_factory=list)
    #: Those of them that mean nothing to the rules.
    unknown: list[str] = field(default_factory=list)
    #: Whether it speaks of all there are, as "both" and "the exports" do.
    every: bool = False
    #: Whether its sentence ends in a question mark.
    asks: bool = False


def understand(
    now: Situation,
    verbs: Mapping[str, Sequence[str]],
    names: Iterable[str] = (),
    nouns: Iterable[str] = (),
) -> list[Clause]:
    """The clauses of the user's latest message.

    If the agent had asked "Shall I …?" or "Which … shall I …?", an answer comes back as the
    request or the refusal that it stands for.

    Args:
        verbs: Each thing that the agent can do, with the words for it.
        names: The real names of what it works on. The ids of its jobs are added.
        nouns: Other words that a clear request may hold, such as "table".
    """
    if len(now.last_said) > MAX_MESSAGE_CHARS:
        return []
    job_ids = [str(each.response["job_id"]) for each in now.calls if "job_id" in each.response]
    reader = _Reader({**english.JOB_VERBS, **verbs}, [*names, *job_ids], nouns)
    clauses = reader.read(now.last_said)
    # `compose` puts a backslash before Markdown's marks.
    if offers := _OFFER.findall(re.sub(r"\\(.)", r"\1", _FENCED.sub("", now.asked))):
        which, offer = offers[-1]
        offered = [each for each in reader.read(offer) if each.verb]
        clauses = _choice(clauses, offered) if which else _yes_or_no(clauses, offered)
    for each in clauses:
        if each.mood == "remark" and each.verb and not each.unknown:  # "A ticket, please."
            each.mood = "unclear"
    return _less_retracted(clauses)


class _Token(NamedTuple):
    word: str
    name: str | None = None
    verb: str | None = None


class _Reader:
    def __init__(
        self, verbs: Mapping[str, Sequence[str]], names: list[str], nouns: Iterable[str]
    ) -> None:
        self._verbs = {word: verb for verb, words in verbs.items() for word in words}
        self._names = {_plain(name): name for name in names if _plain(name)}
        self._plurals = english.EVERY | {f"{verb}s" for verb in verbs}
        self._spelled = set(names)
        self._nouns = set(nouns)
        known = sorted({*self._verbs, *self._names, *english.EXCLUDERS}, key=len, reverse=True)
        phrases = "|".join(re.escape(each).replace(r"\ ", r"[\s_]+") for each in known)
        self._pattern = re.compile(rf"(?<!\w)(?:{phrases})(?![-'.]?\w)|{_WORD}", re.IGNORECASE)

    def read(self, text: str) -> list[Clause]:
        clauses: list[Clause] = []
        sentence: list[_Token] = []
        for token in [*self._tokens(text), _Token(".")]:
            if token.word in (".", "!", "?", ";", ""):
                clauses += self._sentence(sentence, asks=token.word == "?")
                sentence = []
            else:
                sentence.append(token)
        return clauses

    def _tokens(self, text: str) -> Iterator[_Token]:
        for found in self._pattern.findall(text.translate(_TYPOGRAPHY)):
            word = _plain(found)
            name = found if found in self._spelled else self._names.get(word)
            yield _Token(word, name, self._verbs.get(word))

    def _sentence(self, tokens: list[_Token], asks: bool) -> list[Clause]:
        parts: list[tuple[str, list[_Token]]] = [("", [])]
        for token in tokens:
            if token.word in english.JOINERS | english.BREAKS | english.EXCLUDERS:
                parts.append((token.word, []))
            else:
                parts[-1][1].append(token)
        clauses: list[Clause] = []
        for link, part in parts:
            if part:
                clauses.append(self._clause(part, link, clauses[-1] if clauses else None, asks))
        # A condition or an alternative anywhere in the sentence casts doubt on all of it.
        doubtful = any(link == "or" for link, _ in parts) or any(
            each.mood != "question" and english.HEDGE.search(" ".join(each.words))
            for each in clauses
        )
        return [_doubted(each) if doubtful else each for each in clauses]

    def _clause(self, tokens: list[_Token], link: str, before: Clause | None, asks: bool) -> Clause:
        rest, wished = _after_opening(tokens)
        verb = next((each for each in rest if each.verb), None)
        others = [each for each in rest if each is not verb]
        known = english.FILLER | self._nouns
        clause = Clause(
            "remark",
            verb.verb if verb else None,
            self._names_in(others),
            [each.word for each in tokens],
            [each.word for each in others if not (each.name or each.verb or each.word in known)],
            any(each.word in self._plurals for each in tokens),
            asks,
        )
        text = " ".join("_" if each.name and len(rest) > 1 else each.word for each in rest)
        commands = bool(verb) and rest[0] is verb and not english.NO_COMMAND.match(text)
        is_bare_name = bool(clause.names) and not clause.unknown
        joined = before if link in english.JOINERS and not _is_yes(before) else None
        if _is_yes(clause):
            return replace(clause, mood="question" if asks else "remark", unknown=[])
        if english.QUESTION.match(text) and not commands:
            clause.mood = "question"
        elif english.CARRY_ON.match(text):
            clause.mood, clause.verb = "refusal", "cancel"
        elif (
            link in english.EXCLUDERS
            or _is_no(clause)
            or english.NEGATION.search(text.replace("never mind", ""))
        ):
            clause.mood = "refusal"
            if before and not _is_no(clause):
                clause.verb = clause.verb or before.verb
        elif joined and commands and not wished and joined.mood != "request":
            clause.mood = "unclear" if joined.mood in ("remark", "thanks") else joined.mood
        elif (wished or commands) and clause.verb != "cancel" and _has_cancel(others):
            clause.mood, clause.verb = "unclear", "cancel"  # "I need the export to stop"
        elif (wished or commands) and before and _is_introduced(before, link):
            clause.mood = "unclear"
        elif wished or commands:
            clause.mood = "unclear" if clause.unknown or (asks and not wished) else "request"
            if clause.unknown and english.ASKS_AFTER_WORK.fullmatch(clause.unknown[0]):
                clause.mood = "question" if clause.verb != "cancel" else "unclear"
        elif english.THANKS.search(text):
            clause.mood = "thanks"
        elif before and (before.verb or before.mood == "request") and is_bare_name:
            # "A1001 and A1002": a bare name continues the clause before it.
            clause.mood, clause.verb = before.mood, before.verb
        elif asks:
            clause.mood = "question"
        return clause

    def _names_in(self, tokens: list[_Token]) -> list[str]:
        """A name that is also an everyday word, such as "data", must stand alone or by "table"."""
        words = [each.word for each in tokens if each.word not in ("the", "please")]
        alone = len(words) == 1 or bool({"table", "target"} & set(words))
        everyday = english.FILLER | self._nouns
        found = [each.name for each in tokens if alone or each.word not in everyday]
        return list(dict.fromkeys(filter(None, found)))


def _plain(text: str) -> str:
    return " ".join(text.lower().replace("_", " ").split())


def _after_opening(tokens: list[_Token]) -> tuple[list[_Token], bool]:
    """What follows words such as "please" and "can you", and whether they voiced a wish."""
    wished = False
    while tokens and not tokens[0].verb:
        text = " ".join(each.word for each in tokens)
        wish = english.WISH.match(text)
        if not (opening := wish or english.COURTESY.match(text)):
            break
        if len(tokens) == 1 and tokens[0].name:
            break
        tokens, wished = tokens[len(opening[0].split()) :], wished or bool(wish)
    return tokens, wished


def _has_cancel(tokens: list[_Token]) -> bool:
    return any(each.verb == "cancel" for each in tokens)


def _is_introduced(before: Clause, link: str) -> bool:
    """Whether the clause before may quote or forbid this one, as in "Never do this: …"."""
    if link == ":":
        return bool(before.unknown) or before.mood in ("question", "refusal")
    is_bare_refusal = before.mood == "refusal" and not (before.verb or before.names)
    return link == "," and is_bare_refusal and not _is_no(before)


def _is_yes(clause: Clause | None) -> bool:
    return bool(clause and english.YES.fullmatch(" ".join(clause.words)))


def _is_no(clause: Clause) -> bool:
    return bool(english.NO.fullmatch(" ".join(clause.words)))


def _doubted(clause: Clause) -> Clause:
    return replace(clause, mood="unclear") if clause.mood == "request" else clause


def _yes_or_no(clauses: list[Clause], offered: list[Clause]) -> list[Clause]:
    """A yes counts only if the rest of the message adds nothing to it."""
    verbs, names = {each.verb for each in offered}, {n for each in offered for n in each.names}

    def agrees(each: Clause) -> bool:
        repeats = each.mood == "request" and each.verb in verbs and set(each.names) <= names
        return repeats or (each.mood == "remark" and _is_yes(each))

    if any(map(agrees, clauses)) and all(agrees(each) or each.mood == "thanks" for each in clauses):
        chosen = [each for each in clauses if each.names and each.mood == "request"]
        if len(offered) == 1 or not chosen:
            return [replace(each, mood="request", unknown=[]) for each in offered]
    if any(map(_is_no, clauses)):
        others = [each for each in clauses if not _is_no(each)]
        return [*(replace(each, mood="refusal") for each in offered), *others]
    return clauses


def _choice(clauses: list[Clause], offered: list[Clause]) -> list[Clause]:
    """Bare names, or "both", complete the request that the agent's question began."""
    if not offered or any(each.mood not in ("remark", "thanks", "request") for each in clauses):
        return clauses
    verb, settled = offered[0].verb, [name for each in offered for name in each.names]
    hedged = any(english.HEDGE.search(" ".join(each.words)) for each in clauses)

    def completed(each: Clause) -> Clause:
        # "It is A1001" picks as clearly as "A1001" does.
        unknown = set(each.unknown) - {"is", "it's", "its", "was", "that's", "use", "i", "mean"}
        is_bare = each.mood == "remark" or (each.mood == "request" and not each.verb)
        if not is_bare or unknown or hedged or not (each.names or each.every):
            return each
        names = list(dict.fromkeys(each.names + settled))
        return replace(each, mood="request", verb=verb, names=names, unknown=[])

    return list(map(completed, clauses))


def _less_retracted(clauses: list[Clause]) -> list[Clause]:
    """In "Refund A1001. No, don't", the refusal takes the request back. A correction does too."""

    def takes_back(later: Clause, request: Clause) -> bool:
        if later.verb == "cancel" != request.verb:
            keeps = later.mood == "refusal" and later.words[-2:] in (
                ["keep", "it"],
                ["leave", "it"],
            )
            withdraws = later.mood == "request" or later.words == ["wait"] or keeps
            return withdraws and set(later.names) <= set(request.names)
        if later.mood == "remark":
            return bool(english.HEDGE.search(" ".join(later.words)))
        same = later.verb in (None, request.verb) and set(later.names) <= set(request.names)
        return later.mood == "refusal" and same

    return [
        _doubted(each) if any(takes_back(later, each) for later in clauses[at + 1 :]) else each
        for at, each in enumerate(clauses)
    ]
