"""The English that the offline rules know. Patterns match lower-case words joined by spaces.

Any other word makes the rules ask, so nothing here has to recognise a hedge or a change of mind.
"""

import re


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


def _opening(*phrases: str) -> re.Pattern[str]:
    return re.compile(f"(?:{'|'.join(phrases)})(?: |$)")


CANCEL = _set("cancel stop abort kill halt terminate withdraw") | {"call off", "forget about"}
#: These cancel too, unless a question is open. Then they say no to it.
NEVER_MIND = re.compile("never mind|nevermind|forget it|i changed my mind")

#: Words that change nothing about a request.
FILLER = _set(
    """a an the my our your this that these those it them me us one ones all both every everything
    each whole entire full of to as in into for from on with at please pls kindly now right away
    immediately asap too also again another new fresh up same time simultaneously parallel first
    job jobs running current thanks thank you"""
)
EVERY = _set("all both every everything each them jobs")
#: Words that make a question one about how work is going, and the others that it may hold.
ABOUT_WORK = _set(
    """status progress update updates news done finish finished complete completed ready going did
    pass passed succeed succeeded fail failed running started stuck where where's log logs output
    yet happened happening long longer far still went cancelled canceled stopped working result
    results eta percent rows"""
)
ASKING = _set(
    """what what's whats how how's is are was were has have does will any there been be go much
    take tell show check read see let know"""
)
#: What may stand beside the name that answers "Which …?".
PICKING = _set("is it's its was that's use i mean")

ENDS = _set(". ! ? ;") | {""}
JOINERS = _set("and plus & ,")
#: What follows one of these is not wanted.
EXCLUDERS = _set("except excluding") | {"instead of", "rather than", "other than", "apart from"}
LINKS = JOINERS | EXCLUDERS | _set("but so then -")

COURTESY = _opening("please|pls|kindly|now|ok(ay)?|yes|yeah|sure|hi|hello|hey|also|go ahead|let's")
WISH = _opening(
    "(can|could|would|will) (you|u|we)( mind)?|(can|could|may) (i|we) (please )?(get|have)",
    "((can|could|may) (i|we) (please )?)?(talk|speak) (to|with)",
    "(i|we)('d| would)? (really |still |also )?(want|need|prefer|rather)( you)?( to)?( have)?",
    "(i|we)('d| would) (really |still |also )?(like|love)( you)?( to)?( have)?",
    "(give|send|make) (me|us)|get|start|begin|run|make|do(?! (not|you|i|we|they))|kick off",
    "create|generate|issue|process|open(?= an? )|bring in|launch|trigger|request",
)
REFUSAL = _opening("((i|we) )?(don't|dont|do not)( (want|need)( you)?( to)?)?|no need to|not|never")
KEEP = _opening("keep|leave")
QUESTION = _opening(
    "(what|where|how)('?s)?|why|who|which|(is|are|was|were|has|have|did|does)(n't)?|am|had|any",
    "do (you|i|we|they)|should|shall|can|could|will|would|may|when (is|will|does|did|was|can)",
    "tell|show|check|read|list|know|see|explain|let me (know|see)|help",
)
#: A verb in the past, or one that is used as a noun: "Refunded A1", "Refund for A1".
NO_COMMAND = re.compile(r"\w+ed\b|\w+ (for|of)\b")

# The rest must match a whole clause.
CARRY_ON = re.compile(
    "(i('ll| will| can|'d rather) )?(keep (going|waiting)|continue|carry on)"
    "|i('ll| will| can|'d rather) wait"
)
TELL_ME = re.compile("(tell me|let me know) (when it('s| is) (done|ready|finished)|how it goes)")
_YES = (
    "(?:yes|yeah|yea|yep|yup|y|sure|ok|okay|alright|all right|fine|please|do( it| that| so)?"
    "|go ahead|go on|go for it|of course|absolutely|certainly|definitely|sounds good|why not"
    "|correct|proceed|(i |it's |it is )?(approve|confirm)(d|ed)?( it| that)?"
    "|that('s| is| would be) (fine|right|good|great|helpful))"
)
YES = re.compile(f"{_YES}( ({_YES}|thanks|thank you))*")
_NOTED = (
    "(?:ok|okay|alright|all right|fine|sounds good|that('s| is) (fine|right|good|great|helpful)"
    "|correct|got it|cool|great|good|nice|noted|understood|i see|thanks|thank you|cheers)"
)
#: These may go with a yes. Alone, they may mean only that the user has read the last reply.
NOTED = re.compile(f"{_NOTED}( {_NOTED})*")
NOT_YET = re.compile("not (now|yet)( thanks| thank you)?")
NO = re.compile(
    f"(no( way)?|nope|nah|n|(please )?(don't|do not)|better not|{NOT_YET.pattern}"
    "|(i )?(refuse|decline|reject(ed)?|deny|denied)( it| that)?)( thanks| thank you)?"
)
THANKS = _opening("thanks|thank you|cheers")
PATTERNS = (COURTESY, WISH, REFUSAL, KEEP, QUESTION, CARRY_ON, YES, NO, THANKS)
