"""Answers the customer's message."""

from collections.abc import Iterator

from adk_longrun.offline import Clause, Reply, Situation, ask, call

from .cases import called_off, cancel_jobs, in_words, named_in, names_the_supervisor, orders_of

WHICH_ORDER = "Which order shall I refund? Give me its order id, which looks like A1001."


def on_message(now: Situation, clauses: list[Clause]) -> Iterator[Reply]:
    waiting = orders_of(now.open_jobs())
    just_ended = [order for order in orders_of(now.news) if order not in waiting]
    named = named_in(clauses)
    if withdrawn := called_off(clauses, waiting + just_ended):
        for order in withdrawn:
            yield [f"All right, I will not refund order {order}.", *cancel_jobs(now, order)]
        waiting = [order for order in waiting if order not in withdrawn]
    acts = [each for each in clauses if each.verb and each.mood in ("request", "unclear")]
    for each in acts:
        yield _act(now, each, clauses, waiting, just_ended)
    if acts or withdrawn:
        return
    moods = {each.mood for each in clauses}
    if "question" in moods and named:
        yield [call("order_status", order_id=order) for order in named]
    elif "question" in moods and waiting:
        yield [call("check_job", job_id=job.response["job_id"]) for job in now.open_jobs()]
    elif waiting:
        yield f"I am still waiting to hear about {in_words(waiting)}, and will tell you when I do."
    elif just_ended:
        return
    elif "refusal" in moods:
        yield f"All right, I will leave {in_words(named) or 'things'} alone."
    elif "thanks" in moods:
        yield "You are welcome."
    elif named:
        yield ask(f"Shall I refund {in_words(named)}?")
    elif "question" in moods and (earlier := orders_of(now.calls)):
        yield call("order_status", order_id=earlier[-1])
    else:
        yield 'I handle refunds. Say "Refund order A1001", with your own order id.'


def _act(
    now: Situation, wish: Clause, clauses: list[Clause], waiting: list[str], just_ended: list[str]
) -> Reply:
    # In "I want a refund, order A1004", the order stands by itself.
    bare = [each for each in clauses if each.mood == "remark" and not each.unknown]
    named = named_in([wish]) or named_in(bare)
    if wish.verb == "cancel":
        tasks = [job for job in now.open_jobs() if job.name == "ask_supervisor"]
        if wish.mood == "request" and names_the_supervisor(wish):
            cancels = [call("cancel_job", job_id=task.response["job_id"]) for task in tasks]
            return ["All right, no supervisor.", *cancels]
        if wish.mood == "unclear" and waiting:
            return ask(f"Shall I cancel the refund of {in_words(waiting)}?")
        stopped = called_off([wish], orders_of(now.open_jobs()) + just_ended)
        return [] if stopped or just_ended else "No such refund is under way."
    if wish.verb == "refund":
        # Orders are listed with "and" or commas. "A1001 to A1004" means something else.
        if named and wish.mood == "request" and len(wish.names) < 2:
            return [
                f"I am already verifying order {order}."
                if order in waiting
                else call("verify_order", order_id=order)
                for order in named
                if order not in just_ended
            ]
        if guess := named or named_in([each for each in clauses if each.mood != "refusal"]):
            return ask(f"Shall I refund {in_words(guess)}?")
        if waiting or just_ended:
            return f"I am already working on {in_words(waiting)}." if waiting else []
        return ask(WHICH_ORDER)
    deed = "bring in a supervisor" if wish.verb == "escalate" else "open a ticket"
    if not (about := [order for order in named or waiting if order not in just_ended]):
        return [] if just_ended else ask(f"For which order shall I {deed}?")
    if wish.mood == "unclear":
        return ask(f"Shall I {deed} for {in_words(about)}?")
    if wish.verb == "escalate":
        reason = "The customer asked for a supervisor."
        return [call("ask_supervisor", order_id=order, reason=reason) for order in about]
    summary = "The customer wants a refund."
    return [call("open_ticket", order_id=order, summary=summary) for order in about]
