"""Answers the customer's message."""

from adk_longrun.offline import Clause, Message, Reply, Situation, ask, call, compose

from . import cases, delays
from .cases import in_words, named_in, orders_of

WHICH_ORDER = "Which order shall I refund? Give me its order id, which looks like A1001."
WILL_ASK = "I will ask you before I pay anything."
HELP = 'I handle refunds. Say "Refund order A1001" or "What is the status of order A1001?".'


def on_message(now: Situation, message: Message) -> Reply:
    withdrawn = cases.called_off(now, message)
    replies: list[Reply] = [
        [cases.WITHDRAWN.format(order), *cases.cancel_jobs(now, order)] for order in withdrawn
    ]
    active = [order for order in cases.under_way(now) if order not in withdrawn]
    wishes = [each for each in message.clauses if each.mood in ("request", "unclear")]
    for verb in dict.fromkeys(each.verb for each in wishes):
        alike = [each for each in wishes if each.verb == verb]
        if verb == "refund":
            replies.append(_refund(now, message, alike))
        elif verb in ("escalate", "ticket"):
            replies.append(_hand_over(now, verb, alike, active))
        elif verb == "cancel" and not withdrawn:
            replies.append(_cancel(now, alike, active))
    if not withdrawn and (declined := delays.declined(now, message)):
        going_on = delays.DECLINED.format(in_words(declined))
        return compose(going_on, WILL_ASK if message.doubt else None, *replies)
    if not replies:
        return _chat(now, message, active)
    return compose(message.doubt or None, *replies)


def _refund(now: Situation, message: Message, wishes: list[Clause]) -> Reply:
    named, waiting = named_in(wishes), orders_of(now.open_jobs())
    # Orders are listed with "and" or commas. "A1001 to A1004" means something else.
    if named and all(each.mood == "request" and len(each.names) < 2 for each in wishes):
        return [
            f"I am already working on order {order}."
            if order in waiting
            else call("verify_order", order_id=order)
            for order in named
            if order not in cases.cleared(now)
        ]
    if guess := named or named_in([each for each in message.clauses if each.mood != "refusal"]):
        return ask(f"Shall I refund {in_words(guess)}?")
    if waiting:
        return f"I am already working on {in_words(waiting)}."
    return [] if cases.cleared(now) else ask(WHICH_ORDER)


def _hand_over(now: Situation, verb: str, wishes: list[Clause], active: list[str]) -> Reply:
    deed = "bring in a supervisor" if verb == "escalate" else "open a ticket"
    if not (about := named_in(wishes) or delays.meant(now, active)):
        return ask(f"For which order shall I {deed}?")
    if any(each.mood == "unclear" for each in wishes):
        return ask(f"Shall I {deed} for {in_words(about)}?")
    if verb == "escalate":
        reason = "The customer asked for a supervisor."
        return [call("ask_supervisor", order_id=order, reason=reason) for order in about]
    summary = "The customer wants a refund."
    return [call("open_ticket", order_id=order, summary=summary) for order in about]


def _cancel(now: Situation, wishes: list[Clause], active: list[str]) -> Reply:
    """A cancel that has not clearly called off a refund."""
    about = [order for order in named_in(wishes) or active if order in active]
    if not about:
        return "No such refund is under way."
    if all(each.mood == "request" and "supervisor" in each.words for each in wishes):
        tasks = [job for job in now.open_jobs() if job.name == "ask_supervisor"]
        ids = [job.response["job_id"] for job in tasks if job.args["order_id"] in about]
        return ["All right, no supervisor.", *(call("cancel_job", job_id=id) for id in ids)]
    return ask(f"Shall I cancel the refund of {in_words(about)}?")


def _chat(now: Situation, message: Message, active: list[str]) -> Reply:
    """A message that asks for nothing to be done."""
    moods, named = {each.mood for each in message.clauses}, named_in(message.clauses)
    waiting = orders_of(now.open_jobs())
    if "question" in moods and named:
        return [call("order_status", order_id=order) for order in named]
    if any(each.about_work for each in message.clauses):
        if waiting:
            return [call("check_job", job_id=job.response["job_id"]) for job in now.open_jobs()]
        if not active and (earlier := orders_of(now.calls)):
            return call("order_status", order_id=earlier[-1])
    if waiting and message.doubt:
        commands = f'"Refund order {waiting[0]}" or "Cancel the refund of {waiting[0]}"'
        return f"{message.doubt} {WILL_ASK} You can say {commands}."
    if waiting:
        return f"I am still waiting to hear about {in_words(waiting)}, and will tell you when I do."
    if named and not active and moods <= {"remark", "request"}:
        return ask(f"{message.doubt} Shall I refund {in_words(named)}?".strip())
    if active or message.ask_again:  # A payment or a question follows.
        return message.doubt
    if "refusal" in moods and not message.doubt:
        return f"All right, I will leave {in_words(named) or 'things'} alone."
    if "thanks" in moods:
        return "You are welcome."
    return f"{message.doubt} {HELP}".strip()
