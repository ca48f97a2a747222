"""What the agent does when there is no API key."""

import os

from adk_longrun.offline import JobRules, Reply, Situation, call, compose, understand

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
#: A message made of these words is about the wait, and no question for the colleague.
ABOUT_THE_WAIT = """is are was has have did there any how how's what what's where's it they he she
    going done ready finished yet still status progress news update answer answered colleague
    colleague's question long much longer take will work working should i hello hi ok okay yes"""


def rules(now: Situation) -> Reply:
    match now.news[-1].response if now.news and not now.said else {}:
        case {"check_in": {"number": number}} if number <= len(SMALL_TALK):
            return SMALL_TALK[int(number) - 1]
        case {"check_in": _, "elapsed_seconds": seconds}:
            return f"That makes {seconds:.0f} seconds, and I am still here with you."
    return compose(QUESTIONS.report(now), _answer(now) if now.said else None) or "Nothing new."


def _answer(now: Situation) -> Reply:
    clauses = understand(now, {}, nouns=ABOUT_THE_WAIT.split())
    steers = any(each.verb == "cancel" and each.mood != "question" for each in clauses)
    has_topic = any(each.unknown and each.mood in ("question", "unclear") for each in clauses)
    is_chat = not any(each.unknown and each.mood not in ("thanks", "refusal") for each in clauses)
    if (steers and (now.open_jobs() or not has_topic)) or (clauses and is_chat):
        reply = QUESTIONS.answer(now, clauses)
        return "Ask me a question, and I will put it to my colleague." if reply is None else reply
    if now.open_jobs():
        return 'My colleague takes one question at a time. Wait for the answer, or say "cancel".'
    return call("ask_colleague", **{ARGUMENT: now.said})
