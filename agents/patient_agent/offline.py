"""What the agent does when there is no API key."""

import os

from adk_longrun.offline import JobRules, Message, Reader, Reply, Situation, call, compose, conclude

#: What the tool calls the question, which depends on where the colleague is.
ARGUMENT = "request" if os.environ.get("COLLEAGUE_URL", "").strip() else "question"
SMALL_TALK = (
    "My colleague is thinking it over.",
    "Good questions take a moment.",
    "I can almost hear the gears turning.",
    "This one is getting proper attention.",
    "Thank you for bearing with us.",
    "It should not be much longer.",
)
QUESTIONS = JobRules(
    "ask_colleague",
    subject=lambda args: f'my colleague\'s work on "{str(args.get(ARGUMENT))[:80]}"',
    outcome=lambda answer: f"is done. The answer is: {answer}",
)
NOUNS = ("answer", "answered", "question", "colleague", "colleague's")
BUSY = 'My colleague takes one question at a time. Say "Is it done yet?" or "Cancel".'


def rules(now: Situation) -> Reply:
    match now.news[-1].response if now.news and not now.said else {}:
        case {"status": "in-progress", "check_in": {"number": n}} if n <= len(SMALL_TALK):
            return SMALL_TALK[int(n) - 1]
        case {"status": "in-progress", "check_in": _, "elapsed_seconds": seconds}:
            return f"That makes {seconds:.0f} seconds, and I am still here with you."
    message = Reader(now, {}, nouns=NOUNS).latest()
    reply = compose(QUESTIONS.report(now), _answer(now, message) if now.said else None)
    return conclude(reply, message.ask_again, QUESTIONS.question(now)) or "Nothing new."


def _answer(now: Situation, message: Message) -> Reply:
    """A message that the rules understand is about the wait. Any other is for the colleague."""
    if message.doubt and not now.open_jobs():
        return call("ask_colleague", **{ARGUMENT: now.said})
    if (about_the_wait := QUESTIONS.answer(now, message.clauses)) is not None:
        return about_the_wait
    return BUSY if now.open_jobs() else "Ask me a question, and I will put it to my colleague."
