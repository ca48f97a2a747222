"""What the agent does while a verification drags. It follows the list in the instruction."""

import re

from google.genai.types import Part

from adk_longrun.offline import Exchange, Message, Situation, ask, call

from .cases import has_asked, in_words, named_in, orders_of

REASSURANCE = "Verifying {} is taking a little longer than usual. I am still on it."
SUPERVISOR_OFFER = "Shall I bring in a supervisor?"
TICKET_OFFER = "Shall I open a ticket?"
DECLINED = "All right, we will go on waiting for {}."
#: The time between check-ins once there is nothing left to try. A result comes at once anyway.
QUIET_SECONDS = 600


def next_step(now: Situation, message: Message) -> Part | None:
    """Each order goes by its own verification's age."""
    checks = [job for job in now.open_jobs() if job.name == "verify_order"]
    if not checks:
        return None
    checks = [job for job in checks if not _is_handed_over(now, message, job)]
    slow = _older(now, checks, 10)
    if not all(_reports(now, job) for job in slow):
        return call("status_agent", request="Is the verification service up?")

    is_down = slow and "down" in _reports(now, slow[0])[-1]
    late = slow if is_down else _older(now, checks, 30)
    these = in_words(orders_of(late))
    offer = f"Verifying {these} is taking too long. {SUPERVISOR_OFFER}"
    if is_down:
        offer = f"I am sorry: I cannot verify {these}, as the service is down. {TICKET_OFFER}"
    other = _last_question("\n".join(each for each in now.replied if isinstance(each, str)))
    if late and not has_asked(now, offer) and (not other or _holds_offer(other)):
        return ask(offer)
    if late == checks:  # `seconds` moves the check-in of every open job.
        return call("keep_waiting", seconds=QUIET_SECONDS)
    untold = [j for j in _older(now, checks, 15) if j not in late and not _is_reassured(now, j)]
    if untold:
        return call("keep_waiting", say=REASSURANCE.format(in_words(orders_of(untold))))
    return None


def is_offer(question: Part | None) -> bool:
    """`next_step` puts an offer again itself, for as long as the delay lasts."""
    return bool(question and question.function_call and _holds_offer(question.function_call.args))


def meant(now: Situation, orders: list[str]) -> list[str]:
    """Which of these a message that names none is about. After an offer, only those it named."""
    question = _last_question(now.asked)
    return [order for order in orders if _names(question, order) or not _holds_offer(question)]


def declined(now: Situation, message: Message) -> list[str]:
    """The open orders for which the message turns down a supervisor or a ticket."""
    noes = [e for e in message.clauses if e.mood == "refusal" and e.verb in ("escalate", "ticket")]
    waiting = orders_of(now.open_jobs()) if noes else []
    return [order for order in waiting if order in (named_in(noes) or meant(now, waiting))]


def _is_handed_over(now: Situation, message: Message, check: Exchange) -> bool:
    """Whether a supervisor has the order, or the customer has chosen to wait."""
    order, since = check.args.get("order_id", ""), _since(now, check)
    tasks = [each for each in now.calls if each.name == "ask_supervisor"]
    escalated = orders_of([each for each in tasks if each in since or each in now.open_jobs()])
    lines = (line for each in since if isinstance(each, str) for line in each.splitlines())
    waits = any(DECLINED.split("{}")[0] in line and _names(line, order) for line in lines)
    return waits or order in escalated + declined(now, message)


def _is_reassured(now: Situation, check: Exchange) -> bool:
    said = (each.args.get("say", "") for each in _since(now, check) if isinstance(each, Exchange))
    return any(_names(each, check.args.get("order_id", "")) for each in said)


def _older(now: Situation, checks: list[Exchange], seconds: float) -> list[Exchange]:
    return [job for job in checks if now.facts(job).get("elapsed_seconds", 0) >= seconds]


def _reports(now: Situation, check: Exchange) -> list[str]:
    since = now.calls[now.calls.index(check) :]
    return [str(each.response) for each in since if each.name == "status_agent"]


def _since(now: Situation, check: Exchange) -> list[str | Exchange]:
    return now.history[now.history.index(check) :] if check in now.history else now.history


def _last_question(text: str) -> str:
    return next((line for line in reversed(text.splitlines()) if "shall i " in line.lower()), "")


def _holds_offer(words: object) -> bool:
    return SUPERVISOR_OFFER in str(words) or TICKET_OFFER in str(words)


def _names(text: str, order: str) -> bool:
    return bool(re.search(rf"\border {re.escape(order)}\b", text))
