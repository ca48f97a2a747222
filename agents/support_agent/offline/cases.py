"""Finds the orders that a message or a call is about."""

from google.genai.types import Part

from adk_longrun.offline import Clause, Exchange, Situation, call


def named_in(clauses: list[Clause]) -> list[str]:
    names = (name for each in clauses for name in each.names if not name.startswith("job-"))
    return list(dict.fromkeys(names))


def orders_of(calls: list[Exchange]) -> list[str]:
    return list(dict.fromkeys(each.args["order_id"] for each in calls if "order_id" in each.args))


def called_off(clauses: list[Clause], under_way: list[str]) -> list[str]:
    """The orders that the customer has called off, by a cancel or by "do not refund"."""
    spared = named_in([each for each in clauses if (each.mood, each.verb) == ("refusal", "cancel")])
    return [
        order
        for order in under_way
        if order not in spared
        and any(
            (each.mood, each.verb) in (("request", "cancel"), ("refusal", "refund"))
            and not names_the_supervisor(each)
            and order in (named_in([each]) or under_way)
            for each in clauses
        )
    ]


def names_the_supervisor(clause: Clause) -> bool:
    return bool({"supervisor", "manager"} & set(clause.words))


def in_words(ids: list[str]) -> str:
    return " and ".join(f"order {order}" for order in ids)


def cancel_jobs(now: Situation, order: str) -> list[Part]:
    jobs = [job for job in now.open_jobs() if job.args.get("order_id") == order]
    return [call("cancel_job", job_id=job.response["job_id"]) for job in jobs]
