"""Where each order's refund stands in this conversation."""

from google.genai.types import Part

from adk_longrun.offline import Clause, Exchange, Message, Situation, call

WITHDRAWN = "All right, I will not refund order {}."


def named_in(clauses: list[Clause]) -> list[str]:
    names = (name for each in clauses for name in each.names if not name.startswith("job-"))
    return list(dict.fromkeys(names))


def orders_of(calls: list[Exchange]) -> list[str]:
    return list(dict.fromkeys(each.args["order_id"] for each in calls if "order_id" in each.args))


def in_words(ids: list[str]) -> str:
    return " and ".join(f"order {order}" for order in ids)


def cleared(now: Situation) -> list[str]:
    """The orders that are verified or approved, and have been neither paid nor dropped since."""
    due: list[str] = []
    for step in now.history:
        if isinstance(step, str):
            due = [order for order in due if WITHDRAWN.format(order) not in step]
            continue
        order = step.args.get("order_id", "")
        match step.name, now.facts(step).get("result"):
            case "verify_order", str(verdict) if verdict.startswith("Verified"):
                due.append(order)
            case "ask_supervisor", {"answer": "approve"}:
                due.append(order)
            case "ask_supervisor", {"answered_by": "default"}:
                pass  # Nobody has decided anything.
            case ("ask_supervisor", {"answer": "deny"}) | ("refund_order" | "open_ticket", _):
                due = [other for other in due if other != order]
    return list(dict.fromkeys(due))


def under_way(now: Situation) -> list[str]:
    return list(dict.fromkeys(orders_of(now.open_jobs()) + cleared(now)))


def called_off(now: Situation, message: Message) -> list[str]:
    """The orders that the customer clearly calls off, by a cancel or by "do not refund"."""
    spared = named_in([e for e in message.clauses if (e.mood, e.verb) == ("refusal", "cancel")])
    active = [order for order in under_way(now) if order not in spared]
    return [
        order
        for order in active
        for each in message.clauses
        if (each.mood, each.verb) in (("request", "cancel"), ("refusal", "refund"))
        and not {"supervisor", "manager", "human", "ticket"} & set(each.words)
        and (order in each.names if each.names else each.every or len(active) == 1)
    ]


def cancel_jobs(now: Situation, order: str) -> list[Part]:
    jobs = [job for job in now.open_jobs() if job.args.get("order_id") == order]
    return [call("cancel_job", job_id=job.response["job_id"]) for job in jobs]


def has_asked(now: Situation, words: str) -> bool:
    """Whether the agent has put this question since the customer last spoke."""
    return any(words in each for each in now.replied if isinstance(each, str))
