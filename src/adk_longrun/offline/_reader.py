"""Decides what a message asks for, given the question that is open. A doubt makes it ask."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from google.genai import types

from . import _words as english
from ._clauses import Clause, Grammar
from ._replies import ask, unfenced
from ._situation import Situation, job_starts

#: A longer message is no command, and is not read.
MAX_MESSAGE_CHARS = 4000

_QUESTION = re.compile(
    r"^.* asks: .*|(?P<which>(?:\w+ )?\bwhich\b[^.?\n]* )?"
    r"\bshall i (?P<offer>(?:(?!shall i )[^?\n])+)\?(?: (?:(?!shall i ).)*$|(?=\s|$))",
    re.IGNORECASE | re.MULTILINE,
)
_PICKING = {"is", "it's", "its", "was", "that's", "use", "i", "mean"}


@dataclass
class Message:
    """The user's message, as far as it is understood."""

    clauses: list[Clause]
    #: A sentence that says what was not understood, or "".
    doubt: str = ""
    #: The agent's question, put again, if it has had no clear answer.
    ask_again: types.Part | None = None


class _Question(NamedTuple):
    text: str
    #: What a yes would request. A job's question offers nothing.
    offered: list[Clause]
    is_choice: bool


class Reader:
    """Reads the user's messages in a `Situation`.

    Args:
        verbs: Each thing that the agent can do, with the words for it.
        names: The real names of what it works on. The ids of its jobs are added.
        nouns: Other words that a clear request may hold, such as "table".
    """

    def __init__(
        self,
        now: Situation,
        verbs: Mapping[str, Sequence[str]],
        names: Iterable[str] = (),
        nouns: Iterable[str] = (),
    ) -> None:
        self._now = now
        self._grammar = Grammar(verbs, [*names, *job_starts(now.calls)], nouns)

    def latest(self) -> Message:
        """The latest message. An answer comes back as the request or refusal that it stands for."""
        now = self._now
        message, question = self._read(now.asked, now.last_said)
        replied = "\n".join(each for each in now.replied if isinstance(each, str))
        if question and question.offered and not self._question(replied):
            how = "" if question.is_choice or question.text[-1] != "?" else " Say yes or no."
            if question.offered[0].verb != "cancel" or now.open_jobs():
                message.ask_again = ask(question.text + how)
        return message

    def wants(self, verb: str, name: str) -> bool:
        """Whether the user has clearly asked for this, and has said nothing doubtful since."""
        for asked, said in reversed([*self._now.earlier, (self._now.asked, self._now.last_said)]):
            message, _ = self._read(asked, said)
            wish = Clause("request", verb, [name])
            if message.doubt or any(_opposes(each, wish) for each in message.clauses):
                return False
            requests = [each for each in message.clauses if each.mood == "request"]
            if any(each.verb == verb and name in each.names for each in requests):
                return True
            if any(not each.verb for each in requests):  # "I want the new one"
                return False
        return False

    def _question(self, asked: str) -> _Question | None:
        text = re.sub(r"\\(.)", r"\1", unfenced(asked))
        *_, found = None, *_QUESTION.finditer(self._grammar.masked(text))
        if not found:
            return None
        parts = self._grammar.clauses(text[slice(*found.span("offer"))])
        offered = [
            Clause("request", parts[0].verb if e.mood == "remark" else e.verb, e.names, e.words)
            for e in parts
            if parts[0].verb and (e is parts[0] or e.names)
        ]
        offered[:1] = [replace(each, every=parts[0].every) for each in offered[:1]]
        return _Question(text[slice(*found.span())], offered, bool(found["which"]))

    def _read(self, asked: str, said: str) -> tuple[Message, _Question | None]:
        """A message, and the question that is still open after it."""
        question = self._question(asked)
        said = said if len(said) <= MAX_MESSAGE_CHARS else ""
        clauses = self._grammar.clauses(said)
        if not question:
            return _checked(clauses), None
        verbs = {each.verb for each in question.offered}
        yes = [each for each in clauses if each.matches(english.YES) and not each.asks]
        no = [each for each in clauses if _says_no(each, question.offered)]
        rest = [each for each in clauses if each not in yes + no]
        restated = [each for each in rest if each.verb in verbs and each.mood == "request"]
        if question.is_choice and not any(each.matches(english.NO) for each in clauses):
            picks = self._grammar.clauses(said, is_choice=True)
            if question.offered and (picked := _picked(picks, question.offered[0])):
                return Message(picked), None
        if no and not (yes or restated):
            refusals = [replace(each, mood="refusal") for each in question.offered]
            # A bare "cancel" may also mean the work under way, so that is asked next.
            rest += [each for each in no if each.verb == "cancel" and each.mood == "request"]
            if all(each.mood == "thanks" or _spares(each) for each in rest):
                return Message(refusals or no, _checked(rest).doubt if rest else ""), None
            wishes = [e for e in _doubted(rest).clauses if e.mood in ("unclear", "question")]
            wishes = [each for each in wishes if not english.NEVER_MIND & set(each.words)]
            return Message([*(refusals or no), *wishes], _doubted(rest).doubt), None
        message = _checked(clauses)
        adds = [each for each in rest if each not in restated and each.mood != "thanks"]
        if no or (yes and adds):
            return _doubted(clauses), question
        if message.doubt or not (restated or (yes and not question.is_choice)):
            return message, question
        names = {name for each in restated for name in each.names}
        repeats = not names or [names <= set(each.names) for each in question.offered] == [True]
        is_yes = repeats and question.offered and not (adds or question.is_choice)
        return Message(question.offered) if is_yes else message, None


def understand(
    now: Situation,
    verbs: Mapping[str, Sequence[str]],
    names: Iterable[str] = (),
    nouns: Iterable[str] = (),
) -> list[Clause]:
    """The clauses of the user's latest message, as a `Reader` finds them."""
    return Reader(now, verbs, names, nouns).latest().clauses


def _checked(clauses: list[Clause]) -> Message:
    """A request stands only if all the message is understood, and none of it says otherwise."""
    requests = [each for each in clauses if each.mood == "request"]
    is_torn = any(
        each.mood == "question" or _opposes(each, request, is_earlier=at < clauses.index(request))
        for request in requests
        for at, each in enumerate(clauses)
    )
    is_clear = clauses and all(map(_is_understood, clauses)) and not is_torn
    return Message(clauses) if is_clear else _doubted(clauses)


def _doubted(clauses: list[Clause]) -> Message:
    def doubted(each: Clause) -> Clause:
        if each.mood == "refusal" and each.verb not in (None, "cancel"):  # It would stop work.
            return replace(each, mood="remark", unknown=each.words)
        return replace(each, mood="unclear") if each.mood == "request" else each

    unknown = next((" ".join(each.words)[:80] for each in clauses if each.unknown), None)
    doubt = f'I did not understand "{unknown}".' if unknown else "I am not sure what you mean."
    return Message(list(map(doubted, clauses)), doubt)


def _is_understood(clause: Clause) -> bool:
    if clause.unknown or clause.mood == "unclear":
        return False
    if clause.mood == "question":
        return clause.about_work and not english.CANCEL & set(clause.words) - set(clause.names)
    return clause.mood != "remark" or not (clause.names or clause.every)


def _opposes(clause: Clause, request: Clause, *, is_earlier: bool = False) -> bool:
    if not set(clause.names) <= set(request.names):
        return False
    if clause.mood == "refusal":
        return clause.verb in (None, request.verb) or bool(clause.names and _spares(clause))
    return clause.mood == "request" and clause.verb == "cancel" != request.verb and not is_earlier


def _spares(clause: Clause) -> bool:
    return (clause.mood, clause.verb) == ("refusal", "cancel")


def _says_no(clause: Clause, offered: list[Clause]) -> bool:
    if clause.mood == "refusal":
        refuses = offered and not clause.names and clause.verb == offered[0].verb
        return bool(refuses) or clause.matches(english.NO)
    text = " ".join(word for word in clause.words if word != "please")
    is_dismissal = text in english.CANCEL and bool(offered) and offered[0].verb != "cancel"
    return clause.mood == "request" and (is_dismissal or text in english.NEVER_MIND)


def _picked(clauses: list[Clause], offer: Clause) -> list[Clause]:
    """Bare names, or "both", complete the request that a "Which …?" began."""
    picks = [e for e in clauses if e.unknown or not (e.mood == "thanks" or e.matches(english.YES))]
    for each in picks:
        is_bare = each.mood == "remark" or (each.mood == "request" and not each.verb)
        is_noun = (
            each.mood == "unclear" and not each.asks and each.verb != "cancel"
        )  # "the X build"
        if (
            not (is_bare or is_noun)
            or set(each.unknown) - _PICKING
            or not (each.names or each.every)
        ):
            return []
    return [
        Clause("request", offer.verb, [*dict.fromkeys(e.names + offer.names)], e.words, [], e.every)
        for e in picks
    ]
