"""Reads a message as the answer to a job's question, but only if it can mean nothing else."""

import re

from . import _words as english
from ._clauses import Clause

_AGREEING = ("yes", "approve", "approved", "ok")
_REFUSING = ("no", "deny", "denied", "reject")


def chosen(clauses: list[Clause], question: str, choices: list[str]) -> str | None:
    """The one choice that every clause but a thank-you stands for."""
    asked = re.findall(r"\w+(?:['.-]\w+)*", re.split(r"[.!:] ", question)[-1].lower())
    meant = {_meaning(each, asked, choices) for each in clauses if not _is_courtesy(each)}
    return meant.pop() if len(meant) == 1 else None


def _is_courtesy(clause: Clause) -> bool:
    return set(clause.words) <= {"please", "thanks", "thank", "you"}


def _meaning(clause: Clause, asked: list[str], choices: list[str]) -> str | None:
    text = " ".join(clause.words)
    if clause.asks or english.NOT_YET.search(text):
        return None
    by_word = {choice.casefold(): choice for choice in choices}
    # In "please publish it", what is left is the word that "Publish it?" began with.
    rest = re.sub(rf"^({english.COURTESY.pattern}|{english.WISH.pattern})+", "", text)
    negated = re.match(r"(no )?(don't|dont|do not) ", rest)
    words = rest[negated.end() if negated else 0 :].split()
    echoes = bool(words) and words[:1] == asked[:1] and set(words) <= {*asked, *english.FILLER}
    if picked := by_word.get(text) or by_word.get(rest.removesuffix(" please")):
        return picked
    if english.NO.fullmatch(text) or text in english.NEVER_MIND or (echoes and negated):
        return next((by_word[word] for word in _REFUSING if word in by_word), None)
    if english.YES.fullmatch(text) or echoes:
        return next((by_word[word] for word in _AGREEING if word in by_word), None)
    return None
