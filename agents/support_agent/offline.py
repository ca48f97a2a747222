"""What the three agents do when there is no API key."""

import re

from google.genai.types import Part

from adk_longrun.offline import Exchange, Reply, Situation, call

ORDER_ID = re.compile(r"\b[A-Z]{0,3}-?\d{3,}\b", re.IGNORECASE)
REASSURANCE = "Verification is taking a little longer than usual. I am still on it."
SUPERVISOR_OFFER = "This is taking too long. Shall I bring in a supervisor?"
TICKET_OFFER = "I am sorry: our verification service is down. Shall I open a ticket for you?"


def verifier_rules(now: Situation) -> Reply:
    if not now.calls:
        return call("look_up_order", order_id=ORDER_ID.findall(now.said)[0])
    found = now.calls[-1].response
    return f"{'Verified' if found['verified'] else 'Not verified'}: {found['reason']}."


def status_rules(now: Situation) -> Reply:
    if not now.calls:
        return call("read_status_page")
    return f"The verification service is {now.calls[-1].response['verification_service']}."


def rules(now: Situation) -> Reply:
    starts = [n for n, each in enumerate(now.calls) if each.name == "verify_order"]
    case = now.calls[starts[-1] :] if starts else []
    for news in now.news:
        if "check_in" not in news.response and (reply := _on_outcome(now, news)):
            return reply
    if now.said:
        return _on_message(now, case)
    if not now.open_jobs():
        return "Is there anything else that I can do for you?"
    if "check_in" in case[0].response:
        return _on_check_in(case)
    return f"I am verifying order {case[0].args['order_id']}. One moment, please."


def _on_message(now: Situation, case: list[Exchange]) -> Reply:
    said = now.said.lower()
    if not now.open_jobs():
        if order := ORDER_ID.search(now.said):
            return call("verify_order", order_id=order[0].upper())
        return "I can help with a refund. What is your order id? It looks like A1001."
    order_id = case[0].args["order_id"]
    offers = [each.args["question"] for each in case if each.name == "ask_user"]
    if re.search(r"\b(cancel|forget it|never mind)\b", said):
        return ["All right, I have stopped.", *_cancel_all(now)]
    if not re.match(r"\W*no\b", said):
        agreed = offers[-1:] if re.search(r"\b(yes|ok|okay|sure|please)\b", said) else []
        if "ticket" in said or agreed == [TICKET_OFFER]:
            return call("open_ticket", order_id=order_id, summary="Refund; verification is down.")
        if "supervisor" in said or agreed == [SUPERVISOR_OFFER]:
            return call("ask_supervisor", order_id=order_id, reason="Verification is slow.")
    return f"I am still waiting to hear about order {order_id}, and will tell you as soon as I do."


def _on_outcome(now: Situation, news: Exchange) -> Reply | None:
    order_id = news.args.get("order_id")
    match news.name, news.response:
        case "verify_order", {"result": str(verdict)} if verdict.startswith("Verified"):
            return call("refund_order", order_id=order_id)
        case "ask_supervisor", {"result": {"answer": "approve"}}:
            return call("refund_order", order_id=order_id)
        case "ask_supervisor", {"status": "pending", "job_id": job_id}:
            return (
                f"I have asked a supervisor, who answers with: adk-longrun resolve {job_id} approve"
            )
        case "status_agent", {"result": str(status)} if "down" in status:
            return call("ask_user", question=TICKET_OFFER)
        case "verify_order", {"result": verdict}:
            words = f"I cannot refund order {order_id}. {verdict}"
        case "ask_supervisor", {"result": _}:
            words = f"I am sorry: no supervisor has approved a refund of order {order_id}."
        case "refund_order", {"refunded": amount, "item": item}:
            words = f"I have refunded {amount} for the {item} of order {order_id}."
        case "open_ticket", {"ticket": ticket}:
            words = f"I have opened ticket {ticket}. A colleague will follow up on your refund."
        case _, {"error": error}:
            words = f"I am sorry, that did not work. {error}"
        case _:
            return None
    return [words, *_cancel_all(now)]


def _on_check_in(case: list[Exchange]) -> Reply:
    seconds = case[0].response["elapsed_seconds"]
    done = {each.name for each in case} | {each.args.get("say") for each in case}
    if "ask_user" in done:
        return call("keep_waiting")
    if seconds >= 10 and "status_agent" not in done:
        return call("status_agent", request="Is the verification service up?")
    if seconds >= 30 and "ask_supervisor" not in done:
        return call("ask_user", question=SUPERVISOR_OFFER)
    if seconds >= 15 and REASSURANCE not in done:
        return call("keep_waiting", say=REASSURANCE)
    return call("keep_waiting")


def _cancel_all(now: Situation) -> list[Part]:
    return [call("cancel_job", job_id=job.response["job_id"]) for job in now.open_jobs()]
