"""The English that the offline rules know. Patterns match lower-case words joined by spaces."""

import re


def _any(*phrases: str) -> str:
    return f"(?:{'|'.join(phrases)})"


#: Verbs that every agent with jobs has.
JOB_VERBS = {
    "cancel": (
        *("cancel", "stop", "abort", "kill", "halt", "terminate", "withdraw", "call off"),
        *("never mind", "nevermind", "forget it", "forget about", "i changed my mind"),
    )
}

#: Words that change nothing about a request.
FILLER = frozenset(
    """a an the my our your this that these those it them me us one ones all both every everything
    each whole entire full of to as in into for from on with at please pls kindly now right away
    immediately asap too also again just another new fresh up off out same time simultaneously
    parallel instead then first job jobs running current thanks thank you""".split()  # noqa: SIM905
)
EVERY = frozenset({"all", "both", "every", "everything", "each", "them", "jobs"})

#: Words that make a question one about how work is going.
ASKS_AFTER_WORK = re.compile(
    r"\b(status|progress|updates?|news|done|finish\w*|complete\w*|ready|going|pass\w*|succe\w*"
    r"|fail\w*|running|started|stuck|where|logs?|output|yet|happen\w*|long\w*|far|still|go|went"
    r"|cancell?ed|stopped|work(ed|ing)|results?|eta|wrong|percent|rows|cancel|stop)\b"
)

JOINERS = frozenset({"and", "or", "nor", "plus", "&"})
BREAKS = frozenset({",", ":", "-", "(", ")", "but", "because", "since", "so", "then"})
#: What follows one of these is not wanted.
EXCLUDERS = frozenset(
    {"except", "instead of", "rather than", "other than", "apart from", "excluding", "besides"}
)
HEDGE = re.compile(
    r"^(only )?(when|once|after|before|until|provided|assuming|suppose|imagine)\b"
    r"|\b(if|unless|maybe|perhaps|later|tomorrow|kidding|jok(e|ing)|said|says|example)\b"
    r"|\b(oops|meant|typo|mistake|wondering|asking|curious)\b"
    r"|\b((scratch|ignore|disregard) (that|this|it))\b"
)

COURTESY = re.compile(
    _any(
        *("please", "pls", "kindly", "now", "just", "ok(ay)?", "yes", "yeah", "sure", "hi"),
        *("hello", "hey", "also", "actually", "well", "oh", "go ahead", "let's", "first", "next"),
    )
    + r"\b ?"
)
_WANT = r"(i|we)('d| would)? (really |just |still |also )?(want|need|prefer|rather)"
_WOULD_LIKE = r"(i|we)('d| would) (really |just |still |also )?(like|love)"
WISH = re.compile(
    _any(
        "(can|could|would|will) (you|u|we)( mind)?",
        "(can|could|may) (i|we) (please )?(get|have|(talk|speak) (to|with))",
        "(talk|speak) (to|with)",
        f"{_any(_WANT, _WOULD_LIKE)}( you)?( to)?( have| get)?",
        "(give|get|send|make) (me|us)",
        *("start", "begin", "run", "make", "do(?! (not|you|i|we|they))", "kick off", "create"),
        *(
            "generate",
            "issue",
            "process",
            "open(?= an? )",
            "bring in",
            "launch",
            "trigger",
            "request",
        ),
    )
    + r"\b ?"
)
QUESTION = re.compile(
    _any(
        *("what", "what's", "whats", "where", "where's", "why", "who", "how", "how's", "which"),
        *("is", "isn't", "are", "was", "wasn't", "were", "am", "has", "hasn't", "have", "had"),
        *("did", "didn't", "does", "doesn't", "do (you|i|we|they)", "should", "shall", "any"),
        *("can", "could", "will", "would", "may", "when (is|will|does|did|was|can)", "i wonder"),
        *("tell", "show", "check", "list", "know", "see", "explain", "let me (know|see)", "help"),
        "(the |an? )?(status|progress|update|logs?)",
    )
    + r"\b"
)
#: A verb in the past, or one that is used as a noun: "Refunded A1", "Refund for A1".
NO_COMMAND = re.compile(r"\w+ed\b|\w+ (for|of)\b")
#: "I haven't had my refund" denies a fact and refuses nothing, so such forms are left out.
NEGATION = re.compile(
    r"(?<!\bhave )(?<!\bhas )(?<!\bdid )(?<!\bis )(?<!\bwas )(?<!\bdoes )(?<!\bare )"
    r"\b(not|no|never|won't|don't|dont|shouldn't|mustn't|without|neither|nothing|skip|hold off)\b"
)
CARRY_ON = re.compile(
    r"(i('ll| will| can|'d| would)? )?(rather )?"
    r"(keep|leave|let (it|them|the)|continue|carry on|wait)\b"
)

_YES = _any(
    *("yes", "yeah", "yea", "yep", "yup", "y", "sure", "ok", "okay", "alright", "all right"),
    *("fine", "please", "do( it| that| so)?", "go ahead", "go on", "go for it", "of course"),
    *("absolutely", "certainly", "definitely", "sounds good", "why not", "correct", "proceed"),
    "(i |it's |it is )?(approve|confirm)(d|ed)?( it| that)?",
    "that('s| is| would be) (fine|right|good|great)",
)
_THANKS = _any("thanks", "thank you")
YES = re.compile(f"{_YES}( {_any(_YES, _THANKS)})*")
NOT_YET = re.compile("not (now|yet)")
_NO = _any(
    *("no( way)?", "nope", "nah", "n", "(please )?(don't|do not)", "better not", NOT_YET.pattern),
    "(i )?(refuse|decline|reject(ed)?|deny|denied)( it| that)?",
)
NO = re.compile(f"{_NO}( {_THANKS})?")
THANKS = re.compile(r"\b(thanks?|thx|cheers)\b")
