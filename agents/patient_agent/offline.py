"""What the agent does when there is no API key."""

from adk_longrun.offline import Reply, Situation, call

SMALL_TALK = (
    "My colleague is thinking it over.",
    "Good questions take a moment.",
    "I can almost hear the gears turning.",
    "This one is getting proper attention.",
    "Thank you for bearing with us.",
    "It should not be much longer.",
)


def rules(now: Situation) -> Reply:
    waiting = now.open_jobs()
    for each in now.news:
        match each.response:
            case {"status": "done", "result": answer}:
                return f"My colleague has answered: {answer}"
            case {"error": error}:
                return f"I could not get an answer. {error}"
            case {"status": "cancelled"}:
                return "I have withdrawn the question."
    if now.said and not waiting:
        return call("ask_colleague", question=now.said)
    if "cancel" in now.said.lower():
        return call("cancel_job", job_id=waiting[0].response["job_id"])
    if now.said:
        return "My colleague is still on your first question; the answer will come by itself."
    match now.news[-1].response if now.news else {}:
        case {"check_in": {"number": number}} if number <= len(SMALL_TALK):
            return SMALL_TALK[int(number) - 1]
        case {"check_in": _, "elapsed_seconds": seconds}:
            return f"That makes {seconds:.0f} seconds, and I am still here with you."
    return "I have asked my colleague, who likes to take their time."
