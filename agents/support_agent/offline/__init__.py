"""What the three agents do when there is no API key."""

import re

from adk_longrun.offline import Reply, Situation, ask, call, compose, understand

from .. import orders
from .cases import in_words, orders_of
from .messages import on_message
from .outcomes import on_outcome

VERBS = {
    "refund": ("refund", "refunds", "refunded", "reimburse", "money back"),
    "escalate": ("supervisor", "manager", "human", "escalate"),
    "ticket": ("ticket",),
}
NOUNS = ("order", "orders", "verification", "request", "about")
# An id that is not in the book is still an id, so that the tools can say that there is none.
LOOKS_LIKE_AN_ID = re.compile(r"\b[A-Z]\d{3,}\b", re.IGNORECASE)
REASSURANCE = "Verifying {} is taking a little longer than usual. I am still on it."
SUPERVISOR_OFFER = "Verifying {} is taking too long. Shall I bring in a supervisor?"
TICKET_OFFER = "I am sorry: I cannot verify {}, as the service is down. Shall I open a ticket?"


def rules(now: Situation) -> Reply:
    clauses = []
    if now.said:
        ids = map(str.upper, LOOKS_LIKE_AN_ID.findall(f"{now.asked} {now.said}"))
        clauses = understand(now, VERBS, [*orders.ids(), *ids], NOUNS)
    outcomes = [reply for news in now.news for reply in on_outcome(now, news, clauses)]
    answers = list(on_message(now, clauses)) if now.said else []
    return compose(*outcomes, *answers) or _meanwhile(now)


def _meanwhile(now: Situation) -> Reply:
    checks = [job for job in now.open_jobs() if job.name == "verify_order"]
    if not now.open_jobs():
        return "Is there anything else that I can do for you?"
    if not checks:
        return call("keep_waiting")
    since = now.calls[now.calls.index(checks[0]) :]
    done = {each.name for each in since}
    seconds, these = checks[0].response.get("elapsed_seconds", 0), in_words(orders_of(checks))
    is_down = any("down" in str(e.response) for e in since if e.name == "status_agent")
    if "ask_supervisor" in done or any("I open a" in str(each.args) for each in since):
        return call("keep_waiting")
    if is_down:
        return ask(TICKET_OFFER.format(these))
    if seconds >= 10 and "status_agent" not in done:
        return call("status_agent", request="Is the verification service up?")
    if seconds >= 30 and not any("I bring in" in str(each.args) for each in since):
        return ask(SUPERVISOR_OFFER.format(these))
    if 15 <= seconds < 30 and not any(each.args.get("say") for each in since):
        return call("keep_waiting", say=REASSURANCE.format(these))
    return call("keep_waiting")


def verifier_rules(now: Situation) -> Reply:
    if not now.calls:
        return call("look_up_order", order_id=now.said.removeprefix("Verify order ").rstrip("."))
    found = now.calls[-1].response
    return f"{'Verified' if found['verified'] else 'Not verified'}: {found['reason']}"


def status_rules(now: Situation) -> Reply:
    if not now.calls:
        return call("read_status_page")
    return f"The verification service is {now.calls[-1].response['verification_service']}."
