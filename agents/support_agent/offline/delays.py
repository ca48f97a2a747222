"""What the agent does while a verification drags. It follows the list in the instruction."""

from google.genai.types import Part

from adk_longrun.offline import Exchange, Message, Situation, ask, call

from .cases import has_asked, in_words, orders_of

REASSURANCE = "Verifying {} is taking a little longer than usual. I am still on it."
SUPERVISOR_OFFER = "Shall I bring in a supervisor?"
TICKET_OFFER = "Shall I open a ticket?"
DECLINED = "All right, we will go on waiting."
#: The time between check-ins once there is nothing left to try. A result comes at once anyway.
QUIET_SECONDS = 600


def next_step(now: Situation, message: Message) -> Part | None:
    checks = [job for job in now.open_jobs() if job.name == "verify_order"]
    if not checks:
        return None
    checks = [job for job in checks if not _is_handed_over(now, job)]
    if not checks or declines(message) or has_asked(now):
        return call("keep_waiting", seconds=QUIET_SECONDS)

    seconds, these = now.facts(checks[0]).get("elapsed_seconds", 0), in_words(orders_of(checks))
    since = now.calls[now.calls.index(checks[0]) :]
    reports = [str(each.response) for each in since if each.name == "status_agent"]
    if seconds < 10:
        return None
    if not reports:
        return call("status_agent", request="Is the verification service up?")
    if "down" in reports[-1]:
        return ask(f"I am sorry: I cannot verify {these}, as the service is down. {TICKET_OFFER}")
    if seconds >= 30:
        return ask(f"Verifying {these} is taking too long. {SUPERVISOR_OFFER}")
    if seconds >= 15 and not any(each.args.get("say") for each in since):
        return call("keep_waiting", say=REASSURANCE.format(these))
    return None


def is_offer(question: Part | None) -> bool:
    """`next_step` puts an offer again itself, for as long as the delay lasts."""
    args = question.function_call.args if question and question.function_call else None
    return SUPERVISOR_OFFER in str(args) or TICKET_OFFER in str(args)


def declines(message: Message) -> bool:
    return any(e.mood == "refusal" and e.verb in ("escalate", "ticket") for e in message.clauses)


def _is_handed_over(now: Situation, check: Exchange) -> bool:
    """Whether a supervisor has the order, or the customer has chosen to wait."""
    since = now.history[now.history.index(check) :] if check in now.history else now.history
    tasks = [each for each in now.calls if each.name == "ask_supervisor"]
    escalated = orders_of([each for each in tasks if each in since or each in now.open_jobs()])
    is_declined = any(DECLINED in each for each in since if isinstance(each, str))
    return is_declined or check.args.get("order_id") in escalated
