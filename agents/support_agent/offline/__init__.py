"""What the three agents do when there is no API key."""

import re

from adk_longrun.offline import Reader, Reply, Situation, ask, call, compose, conclude

from .. import orders
from . import delays
from .cases import called_off, cleared, has_asked, in_words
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


def rules(now: Situation) -> Reply:
    typed = " ".join([*(said for _, said in now.earlier), now.last_said])
    ids = [*orders.ids(), *map(str.upper, LOOKS_LIKE_AN_ID.findall(typed))]
    reader = Reader(now, VERBS, ids, NOUNS)
    message = reader.latest()

    withdrawn = called_off(now, message) if now.said else []
    due = [order for order in cleared(now) if order not in withdrawn]
    in_doubt = [order for order in due if not reader.wants("refund", order)]
    reply = compose(
        *(on_outcome(now, news) for news in now.news),
        on_message(now, message) if now.said else None,
        [call("refund_order", order_id=order) for order in due if order not in in_doubt],
    )
    check = f"I can refund {in_words(in_doubt)} now. Shall I refund {in_words(in_doubt)}?"
    reply = conclude(
        reply,
        ask(check) if in_doubt and not has_asked(now, check) else None,
        None if delays.is_offer(message.ask_again) else message.ask_again,
        delays.next_step(now, message),
    )
    return reply or (call("keep_waiting") if now.open_jobs() else "Is there anything else?")


def verifier_rules(now: Situation) -> Reply:
    if not now.calls:
        return call("look_up_order", order_id=now.said.removeprefix("Verify order ").rstrip("."))
    found = now.calls[-1].response
    return f"{'Verified' if found['verified'] else 'Not verified'}: {found['reason']}"


def status_rules(now: Situation) -> Reply:
    if not now.calls:
        return call("read_status_page")
    return f"The verification service is {now.calls[-1].response['verification_service']}."
