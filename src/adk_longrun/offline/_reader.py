"""Decides what a message asks for, given the question that is open. A doubt makes it ask."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace

from google.genai import types

from . import _words as english
from ._clauses import Clause, Grammar, Verbs, only_acknowledges
from ._replies import FENCED, ask
from ._situation import Situation, job_starts

# A job's question, or "Shall I …?" or "Which … shall I …?" with what follows on its line.
_QUESTION = re.compile(
    r"(?im)^.* asks: .*|(?P<which>(?:\w+ )?\bwhich\b[^.?\n]* )?"
    r"\bshall i (?P<offer>(?:(?!shall i )[^?\n])+)\?(?: (?:(?!shall i ).)*$|(?=\s|$))"
)


@dataclass
class Message:
    clauses: list[Clause]
    #: A sentence that says what was not understood, or "".
    doubt: str = ""
    #: The agent's question, put again, if it has had no clear answer.
    ask_again: types.Part | None = None


class Reader:
    """Reads the user's messages with an agent's verbs, real names and other known words."""

    def __init__(
        self, now: Situation, verbs: Verbs, names: Iterable[str] = (), nouns: Iterable[str] = ()
    ) -> None:
        self._now, self._grammar = now, Grammar(verbs, [*names, *job_starts(now.calls)], nouns)

    def latest(self) -> Message:
        """The latest message. An answer comes back as the request or refusal that it stands for."""
        message = self._read(self._now.asked, self._now.last_said)
        replied = "\n".join(each for each in self._now.replied if isinstance(each, str))
        return replace(message, ask_again=None) if self._question(replied)[0] else message

    def wants(self, verb: str, name: str) -> bool:
        """Whether the user has clearly asked for this, and has said nothing doubtful since."""
        for asked, said in reversed([*self._now.earlier, (self._now.asked, self._now.last_said)]):
            message, wish = self._read(asked, said), Clause("request", verb, [name])
            if message.doubt or any(_opposes(each, wish) for each in message.clauses):
                return False
            about = [(each.mood, each.verb) for each in message.clauses if name in each.names]
            if ("request", verb) in about:
                return True
        return False

    def _question(self, asked: str) -> tuple[str, list[Clause], bool]:
        """The last question, what a yes would request, and whether it wants a name instead."""
        text = re.sub(r"\\(.)", r"\1", FENCED.sub("", asked))
        *_, found = None, *_QUESTION.finditer(self._grammar.masked(text))
        if not found or not (parts := self._grammar.clauses(text[slice(*found.span("offer"))])):
            return found[0] if found else "", [], False
        offered = [
            Clause("request", (parts[0] if e.unknown else e).verb, e.names, e.words, every=e.every)
            for e in parts
            if parts[0].verb and (e is parts[0] or e.names)
        ]
        return text[slice(*found.span())], offered, bool(found["which"])

    def _read(self, asked: str, said: str) -> Message:
        (question, offered, is_choice), clauses = self._question(asked), self._grammar.clauses(said)
        if not question:
            return _checked(clauses)
        verb = offered[0].verb if offered else None
        yes = [each for each in clauses if each.matches(english.YES) and not each.asks]
        no = [each for each in clauses if _says_no(each, verb)]
        again = [e for e in clauses if (e.mood, e.verb) == ("request", verb) and e not in no]
        thanks = [each for each in clauses if each.mood == "thanks" and not each.unknown]
        rest = [each for each in clauses if each not in yes + no + again + thanks]
        if is_choice and not any(each.matches(english.NO) for each in clauses):
            picks = self._grammar.clauses(said, is_choice=True)
            if offered and (picked := _picked(picks, offered[0])):
                return Message(picked)
        if no and not (yes or again):  # Whatever else the message asks for is asked about.
            refusals = [replace(each, mood="refusal") for each in offered] or no
            others = _doubted([e for e in rest if (e.mood, e.verb) != ("refusal", "cancel")])
            is_plain = not others.clauses and not any(e.matches(english.NEVER_MIND) for e in no)
            asks = [each for each in others.clauses if each.mood in ("unclear", "question")]
            return Message(refusals + asks, "" if is_plain else others.doubt)
        names, listed = ({n for each in group for n in each.names} for group in (again, offered))
        adds = yes and (rest or (listed and names - listed))
        stops = any(" ".join(e.words) in english.CANCEL for e in rest)  # The question, or the work?
        message = _doubted(clauses) if no or adds or stops else _checked(clauses)
        if message.doubt or (not again and (is_choice or only_acknowledges(yes))):
            how = " Say yes or no." if question.endswith("?") and not is_choice else ""
            stands = verb and (verb != "cancel" or self._now.open_jobs())
            return replace(message, ask_again=ask(question + how) if stands else None)
        is_same = not names or (len(offered) == 1 and names <= listed)
        return Message(offered) if is_same and offered and not (rest or is_choice) else message


def understand(
    now: Situation, verbs: Verbs, names: Iterable[str] = (), nouns: Iterable[str] = ()
) -> list[Clause]:
    """The clauses of the user's latest message, as a `Reader` finds them."""
    return Reader(now, verbs, names, nouns).latest().clauses


def _checked(clauses: list[Clause]) -> Message:
    """A request stands only if all the message is understood, and none of it says otherwise."""
    is_torn = any(
        each.mood == "question" or (_opposes(each, wish) and (at > n or each.mood == "refusal"))
        for n, wish in enumerate(clauses)
        for at, each in enumerate(clauses)
        if wish.mood == "request" and at != n
    )
    is_clear = clauses and all(each.is_understood for each in clauses) and not is_torn
    return Message(clauses) if is_clear else _doubted(clauses)


def _doubted(clauses: list[Clause]) -> Message:
    def doubted(each: Clause) -> Clause:
        if each.mood == "refusal" and each.verb not in (None, "cancel"):  # It would stop work.
            return replace(each, mood="remark", unknown=each.words)
        return replace(each, mood="unclear") if each.mood == "request" else each

    unknown = next((" ".join(each.words)[:80] for each in clauses if each.unknown), None)
    doubt = f'I did not understand "{unknown}".' if unknown else "I am not sure what you mean."
    return Message(list(map(doubted, clauses)), doubt)


def _opposes(clause: Clause, wish: Clause) -> bool:
    refuses = clause.mood == "refusal" and (clause.names or clause.verb in (None, wish.verb))
    cancels = (clause.mood, clause.verb) == ("request", "cancel") and wish.verb != "cancel"
    is_vague = (clause.mood, clause.verb) == ("request", None) and wish.verb  # "I want that one"
    return bool(is_vague or ((refuses or cancels) and set(clause.names) <= set(wish.names)))


def _says_no(clause: Clause, verb: str | None) -> bool:
    refuses = clause.mood == "refusal" and not clause.names and clause.verb in (None, verb)
    return refuses or (clause.mood == "request" and clause.matches(english.NEVER_MIND))


def _picked(clauses: list[Clause], offer: Clause) -> list[Clause]:
    """Bare names, or "both", complete the request that a "Which …?" began."""
    picked = []
    for each in (
        e for e in clauses if e.unknown or not (e.mood == "thanks" or e.words == ["please"])
    ):
        is_noun = each.mood == "unclear" and each.words[0] == "the"  # "The app build"
        is_bare = is_noun or each.mood == "remark" or (each.mood, each.verb) == ("request", None)
        if not (is_bare and (each.names or each.every)) or set(each.unknown) - english.PICKING:
            return []
        names = list(dict.fromkeys(each.names + offer.names))
        picked.append(replace(offer, names=names, words=each.words + offer.words, every=each.every))
    return picked
