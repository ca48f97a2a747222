"""What the agents do when there is no API key. `decide` follows the instruction in agent.py."""

import re

from adk_longrun.offline import Command, Commands, Exchange, Reply, Situation, call, compose, offer

PHRASES = {
    "I want a refund": "verify_order",
    "Refund order {order_id=A1001}": "verify_order",
    "Refund {a=A1002} and {b=A1004}": "verify_order order_id={a}; verify_order order_id={b}",
    "What is the status of order {order_id=A1001}?": "order_status",
    "Refund {order_id=A1003}": "verify_order",
    "Get me a supervisor for {order_id=A1003}": "ask_supervisor reason='The customer asked.'",
    "Cancel the refund": "cancel all=true",
}
# The rules remember by reading what they have said.
HOLD = "I will ask you before I pay anything."
DROPPED = "All right, I will not refund order {}."
WAITING = "All right, we will go on waiting for order {}."
REASSURANCE = "Verifying order {} is taking a little longer than usual. I am still on it."
#: The time to the next check-in once there is nothing left to try. A result comes at once anyway.
QUIET_SECONDS = 600


class Refunds(Commands):
    def __call__(self, now: Situation) -> Reply:
        """Any message but a command may be a change of mind. So may a cancel that comes late."""
        names = [each.name for each in self.commands_in(now)] if now.said else ["none"]
        in_doubt = not names and (now.open_jobs() or cleared(now))
        if in_doubt or (now.open_jobs() and {"cancel", "cancel_job"} & set(names)):
            now.history.append(HOLD)
            return compose(HOLD, super().__call__(now))
        return super().__call__(now)

    def subject(self, job: Exchange) -> str:
        work = "verification" if job.name == "verify_order" else "supervisor's review"
        return f"the {work} of order {order_of(job)}"

    def tell(self, now: Situation, news: Exchange) -> Reply | None:
        order = order_of(news)
        match news.name, news.response:
            case _, {"check_in": _}:
                return None
            case _, {"result": _} if order in cleared(now):
                restart = super().tell(now, news) if "restarts" in news.response else None
                return compose(restart, cancel_jobs(now, order))
            case _, {"cancelled_by": "agent"} if not any(HOLD in str(e) for e in now.replied):
                return None  # The agent has only tidied up.
            case "order_status", {"item": item, "amount": amount, "is_refunded": is_refunded}:
                has = "has" if is_refunded else "has not"
                return f"Order {order} ({item}, {amount}) {has} been refunded."
            case "status_agent", _:
                return None
            case "ask_supervisor", {"status": "pending"}:
                return f"Order {order} is waiting for a supervisor. I will tell you their answer."
        if ending := last_word(news):
            return [ending, *cancel_jobs(now, order)]
        return super().tell(now, news)

    def run(self, now: Situation, commands: list[Command]) -> Reply:
        if commands[0].name == "cancel" and cleared(now) and not now.open_jobs():
            return [DROPPED.format(order) for order in cleared(now)]
        return super().run(now, commands)

    def on_answer(self, now: Situation, offered: list[Command], is_yes: bool) -> Reply:
        orders = [order_of(each) for each in offered]
        if offered[0].name == "refund_order" and not is_yes:
            return [DROPPED.format(order) for order in orders]
        if offered[0].name in ("ask_supervisor", "open_ticket") and set(orders) <= started(now):
            # A verification that has ended since the offer needs no help.
            unverified = {order_of(job) for job in now.open_jobs()}
            offered = [each for each in offered if order_of(each) in unverified]
            if not (is_yes and offered):
                said = [WAITING.format(order_of(each)) for each in offered]
                return said or ([] if cleared(now) else "That is no longer needed.")
        return super().on_answer(now, offered, is_yes)

    def decide(self, now: Situation) -> Reply | None:
        due = cleared(now)
        held = [order for order in due if has_said(now, order, HOLD)]
        if due != held:
            return [call("refund_order", order_id=order) for order in due if order not in held]
        if held:
            payments = [Command("refund_order", {"order_id": order}) for order in held]
            return once(now, f"Shall I refund order {' and '.join(held)}?", payments)
        return while_verifying(now)


def while_verifying(now: Situation) -> Reply | None:
    """Each order goes by the age of its own verification."""
    ages = {
        order_of(job): now.facts(job).get("elapsed_seconds", 0)
        for job in now.open_jobs()
        if job.name == "verify_order" and not is_handed_over(now, order_of(job))
    }
    reports = [
        [str(each.response) for each in calls_since(now, order) if each.name == "status_agent"]
        for order in ages
        if ages[order] >= 10
    ]
    if not all(reports):
        return call("status_agent", request="Is the verification service up?")
    is_down = any("down" in each[-1] for each in reports)
    late = [order for order in ages if ages[order] >= (10 if is_down else 30)]
    if late and is_down:
        summary = "The customer wants a refund."
        tickets = [Command("open_ticket", {"order_id": o, "summary": summary}) for o in late]
        question = "I am sorry: the verification service is down. Shall I open a ticket?"
        return once(now, question, tickets)
    if late:
        tasks = [Command("ask_supervisor", {"order_id": o, "reason": "Slow check."}) for o in late]
        slow = f"Verifying order {' and '.join(late)} is taking too long."
        return once(now, f"{slow} Shall I bring in a supervisor?", tasks)
    if not now.open_jobs() or all(age < 10 for age in ages.values() or [10]):
        return None
    slow_ones = [order for order in ages if ages[order] >= 15]
    untold = [o for o in slow_ones if not has_said(now, o, REASSURANCE.format(o))]
    waits = [min(at - age for at in (10, 15, 30) if at > age) for age in ages.values()]
    say = {"say": " ".join(map(REASSURANCE.format, untold))} if untold else {}
    return call("keep_waiting", seconds=min(waits, default=QUIET_SECONDS), **say)


def once(now: Situation, question: str, commands: list[Command]) -> Reply:
    """An offer is put again after each message, and not at each check-in."""
    if not any(question in each for each in now.replied if isinstance(each, str)):
        return offer(question, *commands)
    return call("keep_waiting", seconds=QUIET_SECONDS) if now.open_jobs() else []


def cleared(now: Situation) -> list[str]:
    """The orders that are verified or approved, and have been neither paid nor dropped since."""
    due: dict[str, bool] = {}
    for step in now.history:
        if isinstance(step, str):
            due = {order: due[order] and DROPPED.format(order) not in step for order in due}
            continue
        match step.name, now.facts(step).get("result"):
            case "verify_order", str(verdict):
                due[order_of(step)] = verdict.startswith("Verified")
            case "ask_supervisor", {"answer": answer, "answered_by": who} if who != "default":
                due[order_of(step)] = answer == "approve"
            case "refund_order" | "open_ticket", _:
                due[order_of(step)] = False
    return [order for order in due if due[order]]


def last_word(news: Exchange) -> str | None:
    """What to say if the news leaves an order's open jobs with no more use."""
    order = order_of(news)
    match news.name, news.response:
        case "refund_order", {"refunded": amount, "item": item}:
            return f"I have refunded {amount} for the {item} of order {order}."
        case "verify_order", {"result": str(verdict)} if not verdict.startswith("Verified"):
            return f"I cannot refund order {order}. {' '.join(verdict.split())}"
        case "ask_supervisor", {"result": {"answered_by": "default"}}:
            return f"I am sorry: no supervisor answered in time, so order {order} is not refunded."
        case "ask_supervisor", {"result": {"answer": "deny"}}:
            return f"I am sorry: a supervisor has denied the refund of order {order}."
        case "open_ticket", {"ticket": ticket}:
            return f"Order {order} has ticket {ticket}. A colleague will follow up."
    return None


def order_of(call: Exchange | Command) -> str:
    return str(call.args.get("order_id", "")).strip().lstrip("#").upper()


def started(now: Situation) -> set[str]:
    return {order_of(each) for each in now.calls if each.name == "verify_order"}


def since(now: Situation, order: str) -> list[str | Exchange]:
    """All that the agent has said and called since it last began to work on the order."""
    steps = [(n, each) for n, each in enumerate(now.history) if isinstance(each, Exchange)]
    own = [(each.name, n) for n, each in steps if order_of(each) == order]
    starts = [n for name, n in own if name == "verify_order"]
    return now.history[max(starts or [n for name, n in own if name == "ask_supervisor"] or [0]) :]


def calls_since(now: Situation, order: str) -> list[Exchange]:
    return [each for each in since(now, order) if isinstance(each, Exchange)]


def has_said(now: Situation, order: str, words: str) -> bool:
    return any(words in each for each in since(now, order) if isinstance(each, str))


def is_handed_over(now: Situation, order: str) -> bool:
    """Whether a supervisor has the order, or the customer has chosen to wait."""
    tasks = [each for each in calls_since(now, order) if each.name == "ask_supervisor"]
    return order in map(order_of, tasks) or has_said(now, order, WAITING.format(order))


def cancel_jobs(now: Situation, order: str) -> Reply:
    jobs = [job for job in now.open_jobs() if order_of(job) == order]
    return [call("cancel_job", job_id=job.response["job_id"]) for job in jobs]


rules = Refunds(PHRASES, choices={"order_id": re.compile(r"#?[A-Za-z]\d{3,}")})


def verifier_rules(now: Situation) -> Reply:
    if not now.calls:
        return call("look_up_order", order_id=now.said.removeprefix("Verify order ").rstrip("."))
    found = now.calls[-1].response
    return f"{'Verified' if found['verified'] else 'Not verified'}: {found['reason']}"


def status_rules(now: Situation) -> Reply:
    if not now.calls:
        return call("read_status_page")
    return f"The verification service is {now.calls[-1].response['verification_service']}."
