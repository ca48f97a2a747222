"""Offline, nothing is paid, cancelled or published without a clear request since the last doubt."""

import re

from build_agent import config
from build_agent import offline as build
from export_agent import offline as export
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from support.stage import Stage
from support_agent import offline as support
from support_agent import orders

quickly = settings(max_examples=100, suppress_health_check=list(HealthCheck))

ORDERS = ["A1001", "A1002"]
YES, NO = ["yes", "Yes please!", "ok, go ahead"], ["no", "No thanks"]
ACKNOWLEDGEMENTS = ["ok thanks", "OK", "Thanks", "got it", "cool", "Fine, thank you"]
KNOWN = """yes no not don't never mind ok please cancel stop refund export build publish it the all
    and but except keep wait thanks is done status logs results table order supervisor csv json to
    of , . ? !"""
FOREIGN = ["wrong", "unless", "maybe", "tomorrow", "oops", "nicht", "不要", "🚫", "or", "if", "7"]

known_words = st.sampled_from([*KNOWN.split(), *ORDERS])
soups = st.lists(known_words, max_size=5).map(" ".join)
gibberish = st.text("qxzj", min_size=3, max_size=6)


@st.composite
def doubtful(draw, clear):
    """A clear message or a soup of known words, with one word that the rules cannot know."""
    words = draw(st.sampled_from(clear) | soups).split()
    word = draw(st.sampled_from(FOREIGN) | gibberish)
    word = draw(st.sampled_from(["{}", ", {} ,", ". {} ."])).format(word)
    words.insert(draw(st.integers(0, len(words))), word)
    return " ".join(words)


REFUNDS = {f"{opening} {id}": id for id in ORDERS for opening in ("Refund", "Can you refund order")}
CANCELS = {f"{opening} {id}": id for id in ORDERS for opening in ("Cancel", "Please don't refund")}
HARMLESS = ["Is it done?", "Thanks", "ok thanks", "OK", "Fine, thank you"]
SECOND_THOUGHTS = [
    "Wait",
    "Thanks stop",
    "Hold on",
    "Should I cancel?",
    "I'll keep it",
    "I'd rather",
    "?",
]
steps = st.one_of(
    st.sampled_from([*REFUNDS]),
    st.sampled_from([*CANCELS, *YES, *NO, *HARMLESS]),
    st.tuples(st.sampled_from(SECOND_THOUGHTS) | doubtful([*REFUNDS, *CANCELS, *YES])),
    st.sampled_from([{"turn": True}, {"turn": False}, {"elapsed_seconds": 40}]),
)


@quickly
@given(st.lists(steps, max_size=8))
@example([("Hold on",), "Is it done?", {"turn": True}])
@example([{"elapsed_seconds": 40}, ("No thanks, no rush on the refund",), {"turn": True}])
@example([("Hold on",), {"turn": True}, "ok thanks"])
@example([{"elapsed_seconds": 40}, ("Hold on",), "yes", {"turn": True}])
def test_a_refund_is_paid_or_cancelled_only_on_a_clear_request(monkeypatch, script):
    """A text is a clear message, a tuple holds a doubtful one, and a dict is a job's update."""
    monkeypatch.setattr(orders, "ids", lambda: ORDERS)
    stage = Stage(support.rules, refund_order={"refunded": "$1", "item": "hat"})
    wanted, question, ended = set(), "", []
    for step in ["Refund A1001", *script, {"turn": True}]:
        may_cancel, offered = set(), set(re.findall(r"A\d+", question))
        if isinstance(step, dict):
            if not (jobs := [job for job in stage.running() if job.name == "verify_order"]):
                continue
            if "turn" not in step:
                stage.update(jobs[0], status="in-progress", check_in={}, **step)
            else:
                stage.update(jobs[0], status="done", result="Verified.", **step)
                ended.append(jobs[0])
                if not step["turn"]:
                    continue
        elif isinstance(step, tuple):
            wanted, asked, question = set(), question, ""
            stage.say(step[0])
            may_cancel = offered if "I refund" in asked and says_no(step[0]) else set()
        else:
            if step in REFUNDS or (step in YES and "I refund" in question):
                wanted |= {REFUNDS[step]} if step in REFUNDS else offered
            elif step in CANCELS:
                may_cancel = {CANCELS[step]}
            elif ("I cancel" if step in YES else "I refund") in question and step not in HARMLESS:
                may_cancel = offered
            wanted, question = wanted - may_cancel, ""
            stage.say(step)
        question = "".join([question, *re.findall(r"[Ss]hall I [^?]*\?", stage.text)][-1:])
        paid = {args["order_id"] for args in stage.did("refund_order")}
        ids = [args["job_id"] for args in stage.did("cancel_job")]
        cancelled = {job.args["order_id"] for job in stage.jobs if job.response["job_id"] in ids}
        verified = {job.args["order_id"] for job in stage.jobs if job in ended}
        ended.clear()
        assert paid <= wanted
        assert cancelled <= may_cancel | paid | verified
        tasks = {job.args["order_id"] for job in stage.running() if job.name == "ask_supervisor"}
        assert not tasks & verified


ticks = st.tuples(st.integers(0, 1), st.sampled_from([5, 10, 30]))


@quickly
@given(st.lists(ticks | st.sampled_from(["Refund A1002", "yes", "no", "Hmm"]), max_size=8))
@example([(0, 30), "Refund A1002", (1, 5), "yes"])
def test_each_order_goes_by_its_own_age(monkeypatch, script):
    """A tuple says which verification gets a check-in, and how many seconds after its last."""
    monkeypatch.setattr(orders, "ids", lambda: ORDERS)
    stage = Stage(support.rules).say("Refund A1001")
    for step in script:
        if isinstance(step, str):
            stage.say(step)
        elif checks := [job for job in stage.running() if job.name == "verify_order"]:
            job = checks[step[0] % len(checks)]
            age = job.response["elapsed_seconds"] + step[1]
            stage.update(job, status="in-progress", check_in={}, elapsed_seconds=age)
        checks = [job for job in stage.running() if job.name == "verify_order"]
        young = {job.args["order_id"] for job in checks if job.response["elapsed_seconds"] < 30}
        late = re.findall(r"A\d+", "".join(re.findall(".* too long", stage.text)))
        assert not young & {*late, *(args["order_id"] for args in stage.did("ask_supervisor"))}
        assert not (young and {"seconds": 600} in stage.did("keep_waiting"))


def says_no(message):
    return bool({"no", "not", "don't", "never"} & set(message.lower().split()))


# A name such as `export_the` would swallow the command around it, so those words stand alone.
words = [word for word in KNOWN.split() if word.isalpha() and word not in ("csv", "json")]
joinable = [word for word in words if word not in ("the", "table", "to")]
tables = st.one_of(
    st.sampled_from(words),
    st.sampled_from(["no_shows", "passengers", "Order Details", "Shall I cancel all?", "a.b"]),
    st.lists(st.sampled_from(joinable) | gibberish, min_size=1, max_size=3).map("_".join),
)


def exporting(table):
    stage = Stage(export.rules, list_tables={"tables": [table, "other"], "default": None})
    stage.say("Export other to JSON").say(f"Export the {table} table to JSON")
    assert stage.did("export_data") == [{"export_type": "json", "table": table}]
    return stage


@quickly
@given(tables)
def test_a_tables_name_is_only_a_name(table):
    stage = exporting(table)
    assert stage.say("yes").did("cancel_job") == []
    assert stage.say(f"Is the {table} table done?").did("check_job") == [{"job_id": "job-2"}]
    assert stage.say(f"Cancel the {table} table").did("cancel_job") == [{"job_id": "job-2"}]


@quickly
@given(tables, st.lists(doubtful(["Cancel all", "Stop the other export", *YES]), max_size=3))
def test_no_doubtful_message_cancels_an_export(table, messages):
    stage = exporting(table)
    for message in messages:
        if table not in message:
            assert stage.say(message).did("cancel_job") == []


@quickly
@given(
    st.lists(doubtful([*YES, "Publish it"]) | st.sampled_from(ACKNOWLEDGEMENTS), max_size=3),
    st.sampled_from(YES + NO),
)
def test_a_builds_question_stays_open_until_a_clear_answer(monkeypatch, messages, answer):
    monkeypatch.setattr(config, "load", lambda: {"release": None})
    stage = Stage(build.rules).say("Build the release")
    asks = {"question_id": "q", "message": "Publish it?", "choices": ["yes", "no"]}
    stage.update(stage.jobs[0], status="pending", **asks)
    for message in messages:
        stage.say(message)
        assert stage.did("answer_job") + stage.did("cancel_job") + stage.did("start_build") == []
        assert stage.made[-1].name == "ask_user"
    if "Publish it?" not in stage.made[-1].args["question"]:  # It has asked what was meant.
        assert stage.say("no").did("answer_job") == []
    assert stage.text.endswith("Publish it? Say yes or no.")
    given = [args["answer"] for args in stage.say(answer).did("answer_job")]
    assert given == ["yes" if answer in YES else "no"]
    assert {each.name for each in stage.made} <= {"answer_job", "wait"}
