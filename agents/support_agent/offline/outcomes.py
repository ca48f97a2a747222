"""Tells the customer what a tool or a job has returned."""

from dataclasses import replace
from typing import Any

from adk_longrun.offline import Exchange, JobRules, Reply, Situation

from .cases import cancel_jobs, cleared, orders_of

RESTARTED = "The verification of order {} began again after its process stopped."
CHECKS = JobRules(
    "verify_order",
    subject=lambda args: f"the verification of order {args.get('order_id')}",
    outcome=lambda verdict: f"is done. {verdict}",
)


def on_outcome(now: Situation, news: Exchange) -> Reply | None:
    order, job_id = str(news.args.get("order_id")), news.response.get("job_id")
    cancels = [each.args.get("job_id") for each in now.calls if each.name == "cancel_job"]
    if job_id and job_id in cancels:
        return None
    if _leaves_it_cleared(now, news, order):
        return [*_beside_clearance(news, order), *cancel_jobs(now, order)]
    if last_word := _last_word(news, order):
        return [last_word, *cancel_jobs(now, order)]
    match news.name, news.response:
        case "verify_order", {"result": _, "restarts": _}:
            return RESTARTED.format(order)
        case "ask_supervisor", {"status": "pending"}:
            return f"Order {order} is waiting for a supervisor. I will tell you when they answer."
        case "ask_supervisor", {"status": "cancelled"}:
            return f"The question to the supervisor about order {order} was cancelled."
        case "order_status", {"item": item, "amount": amount}:
            return f"Order {order} ({item}, {amount}) {_standing(now, news.response)}."
        case "check_job", {"name": "ask_supervisor", "args": args, "status": "pending"}:
            return f"The supervisor has not answered yet about order {args['order_id']}."
        case _, {"check_in": _} | {"status": "done"}:
            return None
        case (("check_job" | "verify_order"), {"job_id": _}):
            return CHECKS.report(replace(now, news=[news]))
        case _, {"error": error}:
            return f"I am sorry, that did not work. {error}"
    return None


def _leaves_it_cleared(now: Situation, news: Exchange, order: str) -> bool:
    """Whether a job has ended with no word against an order that may be paid."""
    result = news.response.get("result")
    is_against = isinstance(result, str) and not result.startswith("Verified")
    return result is not None and not is_against and order in cleared(now)


def _beside_clearance(news: Exchange, order: str) -> list[str]:
    match news.name, news.response:
        case "verify_order", {"restarts": _}:
            return [RESTARTED.format(order)]
        case "ask_supervisor", {"result": {"answered_by": "default"}}:
            return [f"No supervisor answered in time, but order {order} no longer needs one."]
    return []


def _last_word(news: Exchange, order: str) -> str | None:
    """What to say if the news settles the order, so that its open jobs have no more use."""
    match news.name, news.response:
        case "refund_order", {"refunded": amount, "item": item}:
            return f"I have refunded {amount} for the {item} of order {order}."
        case "verify_order", {"result": str(verdict)} if not verdict.startswith("Verified"):
            return f"I cannot refund order {order}. {verdict}"
        case "ask_supervisor", {"result": {"answered_by": "default"}}:
            return f"I am sorry: no supervisor answered in time, so order {order} is not refunded."
        case "ask_supervisor", {"result": {"answer": "deny"}}:
            return f"I am sorry: a supervisor has denied the refund of order {order}."
        case "open_ticket", {"ticket": ticket}:
            did = "There is already" if news.response.get("already_open") else "I have opened"
            return f"{did} ticket {ticket} for order {order}. A colleague will follow up."
    return None


def _standing(now: Situation, order: dict[str, Any]) -> str:
    if order["is_refunded"]:
        return "has been refunded"
    if order["denied"]:
        return "will not be refunded: a supervisor denied that"
    if order["order_id"] in orders_of(now.open_jobs()):
        return "is still being looked at"
    return "has not been refunded" + (f", and has ticket {t}" if (t := order["ticket"]) else "")
