"""Splits a text into clauses. Real names are found first, and are never read as English."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from . import _words as english

Mood = Literal["request", "unclear", "refusal", "question", "thanks", "remark"]
Verbs = Mapping[str, Sequence[str]]

#: A longer message is no command, and is not read.
MAX_MESSAGE_CHARS = 4000
_WORD = r"\w+(?:['.-]\w+)*|[^\s\"'`#]|\n"
_TYPOGRAPHY = str.maketrans({"\u2019": "'", "\u2014": "-", "\u2013": "-", "_": " "})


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
    #: Whether it asks how work is going.
    about_work: bool = False

    @property
    def is_understood(self) -> bool:
        if self.mood == "question":  # "Should I cancel?" is a doubt.
            return self.about_work and not self.unknown and self.verb != "cancel"
        is_stray = self.mood == "remark" and (self.names or self.every)
        return not (self.unknown or is_stray or self.mood == "unclear")

    def matches(self, pattern: re.Pattern[str]) -> bool:
        return not self.names and bool(pattern.fullmatch(" ".join(self.words)))


class _Token(NamedTuple):
    word: str
    name: str | None = None
    verb: str | None = None


_END = _Token(".")


class Grammar:
    def __init__(self, verbs: Verbs, names: Iterable[str] = (), nouns: Iterable[str] = ()) -> None:
        cancel = {"cancel": [*english.CANCEL, *english.NEVER_MIND.pattern.split("|")]}
        self._verbs = {word: verb for verb, words in {**cancel, **verbs}.items() for word in words}
        self._spelled = list(names)
        self._names = {_plain(name): name for name in self._spelled if _plain(name)}
        self._plurals = english.EVERY | {f"{verb}s" for verb in verbs}
        self._known = english.FILLER | set(nouns)
        self._asking = self._known | english.ABOUT_WORK | english.ASKING
        self._everyday = self._asking | english.LINKS | english.ENDS | set(self._verbs)
        known = sorted({*self._verbs, *self._names, *english.EXCLUDERS}, key=len, reverse=True)
        phrases = "|".join(re.escape(each).replace(r"\ ", r"[\s_]+") for each in known)
        self._pattern = re.compile(rf"(?<!\w)(?:{phrases})(?![-'.]?\w)|{_WORD}", re.IGNORECASE)

    def masked(self, text: str) -> str:
        """The text, as long as before, with each name that could pass for a sentence blanked."""
        for name in (each for each in self._spelled if re.search(r"\w", each) and " " in each):
            text = text.replace(name, "_" * len(name))
        return re.sub(r'"[^"\n]*"', lambda found: "_" * len(found[0]), text)

    def clauses(self, text: str, *, is_choice: bool = False) -> list[Clause]:
        tokens = [*self._tokens(text if len(text) <= MAX_MESSAGE_CHARS else "", is_choice), _END]
        clauses: list[Clause] = []
        start, link = 0, "."
        for at, token in enumerate(tokens):
            if not token.name and token.word in english.LINKS | english.ENDS:
                end = next(t.word for t in tokens[at:] if not t.name and t.word in english.ENDS)
                if start < at:
                    before = clauses[-1] if clauses and link not in english.ENDS else None
                    clauses.append(self._clause(tokens[start:at], link, before, end == "?"))
                if start < at or link not in english.EXCLUDERS | {"but"}:
                    link = token.word
                start = at + 1
        is_cut_off = link in english.EXCLUDERS | {"but"}  # "Cancel all except"
        return [*clauses, Clause("remark", words=[link], unknown=[link])] if is_cut_off else clauses

    def _tokens(self, text: str, is_choice: bool) -> list[_Token]:
        """A name that is also a word we know, such as "status", must stand where a name does."""
        found = self._pattern.findall(text.replace("\u2019", "'"))
        words, tokens = [*map(_plain, found), ""], [_END]
        for spelling, word, after in zip(found, words, words[1:], strict=False):
            name = spelling if spelling in self._spelled else self._names.get(word)
            is_everyday = word in self._everyday or any(p.fullmatch(word) for p in english.PATTERNS)
            if name and is_everyday and not {tokens[-1].word, after} & {"table", "target"}:
                *_, earlier, last = [_END, *(t for t in tokens if t != _Token("the"))]
                is_object = last.verb or last.word == "of" or (is_choice and len(found) <= 2)
                is_listed = last.word in english.JOINERS and earlier.name
                is_label = tokens[-1].word == "the" and after in self._verbs
                name = name if is_object or is_listed or is_label else None
            tokens.append(_Token(word, name, None if name else self._verbs.get(word)))
        return tokens[1:]

    def _clause(self, tokens: list[_Token], link: str, before: Clause | None, asks: bool) -> Clause:
        rest, wished = _after_opening(tokens)
        denial = None if rest and rest[0].verb else english.REFUSAL.match(_text(rest))
        keep = english.KEEP.match(_text(rest)) if any(each.name for each in rest) else None
        if opening := denial or keep:
            rest, _ = _after_opening(rest[len(opening[0].split()) :])
        verbs = [each.verb for each in rest if each.verb]
        commands = bool(rest and rest[0].verb) and not english.NO_COMMAND.match(_text(rest))
        plain = [each.word for each in rest if not (each.name or each.verb)]
        names = list(dict.fromkeys(each.name for each in tokens if each.name))
        every = any(each.word in self._plurals for each in tokens if not each.name)
        verb = "cancel" if keep or "cancel" in verbs else next(iter(verbs), None)
        unknown = [word for word in plain if word not in self._known]
        clause = Clause("remark", verb, names, [each.word for each in tokens], unknown, every, asks)
        is_bare = bool(names) and not (unknown or wished or commands)
        topics = english.ABOUT_WORK & set(unknown)
        if clause.matches(english.NO) or clause.matches(english.CARRY_ON) or (denial and not rest):
            verb = "cancel" if clause.matches(english.CARRY_ON) else None
            return replace(clause, mood="question" if asks else "refusal", verb=verb, unknown=[])
        if clause.matches(english.YES) or clause.matches(english.TELL_ME) or not (rest or wished):
            return replace(clause, unknown=[], about_work=bool(topics))
        if english.THANKS.match(_text(tokens)) and verb != "cancel":
            return replace(clause, mood="thanks", unknown=[w for w in unknown if w != "cheers"])
        if opening or link in english.EXCLUDERS or (link == "but" and is_bare):
            if unknown or (asks and denial and not before):
                return replace(clause, unknown=unknown or clause.words)
            verb = before.verb if before and not (keep or commands) else verb
            return replace(clause, mood="refusal", verb=verb)
        if before and link in english.JOINERS and is_bare and (before.verb or before.names):
            return replace(clause, mood=before.mood, verb=before.verb)  # "A1001 and A1002"
        is_inquiry = topics and verb != "cancel" and set(unknown) <= self._asking  # "The log"
        is_question = english.QUESTION.match(_text(rest)) or (asks and not wished) or is_inquiry
        if is_question and not commands:
            about_work = verb == "cancel" or bool(english.ABOUT_WORK & set(clause.words))
            unknown = [word for word in plain if word not in self._asking]
            return replace(clause, mood="question", unknown=unknown, about_work=about_work)
        if wished or commands:
            # "Don't refund A1 and export it" and "I need the export to stop" can be read two ways.
            is_torn = link == "and" and before and before.mood == "refusal"
            is_clear = not (unknown or is_torn or "cancel" in verbs[1:] or (asks and not wished))
            return replace(clause, mood="request" if is_clear else "unclear")
        if verb and not unknown:  # "A ticket, please."
            return replace(clause, mood="unclear")
        return replace(clause, unknown=unknown or ([] if is_bare or every else plain))


def only_acknowledges(clauses: list[Clause]) -> bool:
    return all(each.matches(english.NOTED) for each in clauses)


def _plain(text: str) -> str:
    return " ".join(text.translate(_TYPOGRAPHY).lower().split())


def _text(tokens: list[_Token]) -> str:
    return " ".join("_" if each.name else each.word for each in tokens)


def _after_opening(tokens: list[_Token]) -> tuple[list[_Token], bool]:
    """What follows words such as "please" and "can you", and whether they voiced a wish."""
    wished = False
    while tokens and not tokens[0].verb:
        wish = english.WISH.match(_text(tokens))
        if not (opening := wish or english.COURTESY.match(_text(tokens))):
            break
        tokens, wished = tokens[len(opening[0].split()) :], wished or bool(wish)
    return tokens, wished
