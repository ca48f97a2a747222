"""Reads a message as the answer to a job's question, but only if it can mean nothing else."""

import re

from . import _words as english
from ._clauses import Clause, only_acknowledges


def chosen(clauses: list[Clause], question: str, choices: list[str]) -> str | None:
    """The one choice that every clause but a thank-you stands for."""
    asked = re.findall(r"\w+(?:['.-]\w+)*", re.split(r"[.!:] ", question)[-1].lower())
    said = [each for each in clauses if not set(each.words) <= {"please", "thanks", "thank", "you"}]
    meant = {_meaning(each, asked, {c.casefold(): c for c in choices}) for each in said}
    unlisted = [each for each in said if " ".join(each.words) not in map(str.casefold, choices)]
    is_vague = unlisted == said and only_acknowledges(said)
    return meant.pop() if len(meant) == 1 and not is_vague else None


def _meaning(clause: Clause, asked: list[str], choices: dict[str, str]) -> str | None:
    if clause.asks or clause.matches(english.NOT_YET):
        return None
    text = " ".join(clause.words)
    # In "please publish it", what is left is the word that "Publish it?" began with.
    rest = re.sub(rf"^({english.COURTESY.pattern}|{english.WISH.pattern})+", "", text)
    words = re.sub(r"^(no )?(don't|dont|do not) ", "", rest).split()
    echoes = words[:1] == asked[:1] != [] and set(words) <= {*asked, *english.FILLER}
    meant = [text, rest.removesuffix(" please")]
    if clause.matches(english.NO) or (echoes and words != rest.split()):
        meant += ["no", "deny", "denied", "reject"]
    elif clause.matches(english.YES) or echoes:
        meant += ["yes", "approve", "approved", "ok"]
    return next((choices[word] for word in meant if word in choices), None)
