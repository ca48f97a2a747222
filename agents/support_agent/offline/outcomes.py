"""Acts on what a tool or a job has returned."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from adk_longrun.offline import Clause, Exchange, JobRules, Reply, Situation, ask, call

from .cases import called_off, cancel_jobs, orders_of

CHECKS = JobRules(
    "verify_order",
    subject=lambda args: f"the verification of order {args.get('order_id')}",
    outcome=lambda verdict: f"is done. {verdict}",
)


def on_outcome(now: Situation, news: Exchange, clauses: list[Clause]) -> Iterator[Reply]:
    order, job_id = str(news.args.get("order_id")), news.response.get("job_id")
    cancels = [each.args.get("job_id") for each in now.calls if each.name == "cancel_job"]
    if job_id and job_id in cancels:
        return
    match news.name, news.response:
        case "verify_order", {"result": str(verdict)} if verdict.startswith("Verified"):
            yield from _pay(now, news, clauses)
        case "ask_supervisor", {"result": {"answer": "approve"}}:
            yield from _pay(now, news, clauses)
        case "verify_order", {"result": verdict}:
            yield [f"I cannot refund order {order}. {verdict}", *cancel_jobs(now, order)]
        case "ask_supervisor", {"result": {"answered_by": "default"}}:
            words = f"I am sorry: no supervisor answered in time, so order {order} is not refunded."
            yield [words, *cancel_jobs(now, order)]
        case "ask_supervisor", {"result": _}:
            words = f"I am sorry: a supervisor has denied the refund of order {order}."
            yield [words, *cancel_jobs(now, order)]
        case "ask_supervisor", {"status": "pending"}:
            command = f"adk-longrun resolve {job_id} approve"
            if any(command in each for each in now.history if isinstance(each, str)):
                yield f"Only a supervisor can decide about order {order}, and none has yet."
            else:
                yield f"I have asked a supervisor about order {order}, who answers with: {command}"
        case "ask_supervisor", {"status": "cancelled"}:
            yield f"The question to the supervisor about order {order} was cancelled."
        case "refund_order", {"refunded": amount, "item": item}:
            words = f"I have refunded {amount} for the {item} of order {order}."
            yield [words, *cancel_jobs(now, order)]
        case "open_ticket", {"ticket": ticket}:
            did = "There is already" if news.response.get("already_open") else "I have opened"
            words = f"{did} ticket {ticket} for order {order}. A colleague will follow up."
            yield [words, *cancel_jobs(now, order)]
        case "order_status", {"item": item, "amount": amount}:
            yield f"Order {order} ({item}, {amount}) {_standing(now, news.response)}."
        case "check_job", {"name": "ask_supervisor", "args": args, "status": "pending"}:
            yield f"The supervisor has not answered yet about order {args['order_id']}."
        case (("check_job" | "verify_order"), {"job_id": _}) if not _is_routine(news):
            yield CHECKS.report(replace(now, news=[news]))
        case _, {"error": error}:
            yield f"I am sorry, that did not work. {error}"


def _is_routine(news: Exchange) -> bool:
    """Whether it is a check-in, or a result that the job's own call brings on the same turn."""
    return "check_in" in news.response or news.response.get("status") == "done"


def _pay(now: Situation, news: Exchange, clauses: list[Clause]) -> Iterator[Reply]:
    """A message that arrives with the go-ahead may have changed the customer's mind."""
    order = news.args["order_id"]
    first = next(each for each in now.news if _clears(each, order))
    denied = any(
        each.args.get("order_id") == order
        and each.response.get("result", {}).get("answer") == "deny"
        for each in now.news
        if each.name == "ask_supervisor"
    )
    if news is not first or denied or called_off(clauses, [order]):
        return
    if news.response.get("restarts"):
        yield f"The verification of order {order} began again after its process stopped."
    elif now.said:
        yield f"The work on order {order} went on while you were away."
    doubts = [
        each
        for each in clauses
        if each.mood == "unclear"
        or (each.mood == "refusal" and not each.verb)
        or (each.mood == "remark" and each.unknown)
        or (each.mood == "question" and each.verb == "cancel")
    ]
    if doubts or (now.said and not clauses):
        yield ask(f"Shall I refund order {order}?")
    else:
        yield call("refund_order", order_id=order)


def _clears(news: Exchange, order: str) -> bool:
    result = news.response.get("result")
    approved = isinstance(result, dict) and result.get("answer") == "approve"
    return news.args.get("order_id") == order and (approved or str(result).startswith("Verified"))


def _standing(now: Situation, order: dict[str, Any]) -> str:
    if order["is_refunded"]:
        return "has been refunded"
    if order["denied"]:
        return "will not be refunded: a supervisor denied that"
    if order["order_id"] in orders_of(now.open_jobs()):
        return "is still being verified"
    return "has not been refunded" + (f", and has ticket {t}" if (t := order["ticket"]) else "")
