"""What the offline rules make of a message, and how they put a reply together."""

import pytest

from adk_longrun.offline import (
    Exchange,
    JobRules,
    Reader,
    Situation,
    ask,
    call,
    compose,
    understand,
)

VERBS = {"refund": ("refund", "money back"), "export": ("export",)}
NAMES = ["A1", "A2", "csv", "Order Details", "order_items", "sales.orders", "data", "don't stop"]


def read(said, asked=""):
    now = Situation(said, [], [], last_said=said, asked=asked)
    return understand(now, VERBS, NAMES, ["order", "table", "data"])


def requests(said, asked=""):
    return [(each.verb, *each.names) for each in read(said, asked) if each.mood == "request"]


@pytest.mark.parametrize(
    "said",
    [
        "refund a1",
        "REFUND ORDER #A1!!",
        "Hi, could you please refund A1?",
        "I\u2019d like a refund for order A1, thanks",
        "Can I get my money back for A1?",
        "Go ahead and refund A1",
        "Refund A1, not A2",
        "Refund A1 instead of A2",
        "Refund A1 rather than A2, please",
        "Don't refund A2, but refund A1",
        "Refund A1 and tell me when it is done",
    ],
)
def test_a_clear_request(said):
    assert requests(said) == [("refund", "A1")]


@pytest.mark.parametrize(
    "said",
    [
        "It arrived broken, so please refund A1.",
        "Refund A1. It was the wrong size.",
        "Refund A1 instead",
        "Refund A1, but",
        "Refund A1. Should I?",
        "Don't refund A2 and refund A1",
        "Did you refund A1?",
        "did you check it and refund A1",
        "Refund A1?",
        "Can I refund A1?",
        "Should we refund A1",
        "Can you tell me whether you will refund A1?",
        "I want to know about the refund of A1",
        "I want the refund status of A1",
        "Refund policy for A1",
        "Please do not refund A1",
        "Could you not refund A1",
        "I don't want a refund for A1 or A2",
        "No need to refund A1 and A2",
        "Never refund A1",
        "Thanks for the refund of A1",
        "The refund of A1 came through",
        "Refund A1 tomorrow",
        "Refund for A1, thanks, got it",
        "Never do this: refund A1",
        "What happens when I type: refund A1",
        "My boss wrote: refund A1",
        "I won't ask you to, refund A1",
        "Refund A1. I'm only asking whether it's possible",
        "Refund A1. Actually I'll keep it",
        "I need the refund of A1 to stop",
        "Open the refund of A1",
        "I love the refund of A1",
        "If it is broken, refund A1",
        "When I say so, refund A1",
        "Refund A1 or A2",
        "Refund A1. No, don't.",
        "Refund A1... actually, never mind",
        "Refund A1, just kidding",
        "Refund A1. Just kidding!",
        "Refund A1. Sorry, I meant A2",
        "Refund A1. Oops. Ignore that.",
        "I tried to call and refund A1",
        "A1",
        "yes",
        "Refund A1. " * 400,
    ],
)
def test_anything_less_is_no_request(said):
    assert [each for each in requests(said) if each[0] == "refund"] == []


@pytest.mark.parametrize(
    ("said", "names"),
    [
        ("Export the ORDER  details table", ["Order Details"]),
        ("Export order items as CSV.", ["order_items", "csv"]),
        ("Export sales.orders.", ["sales.orders"]),
        ("Export don't stop", ["don't stop"]),
        ("Export my data to CSV", ["csv"]),
        ("Export the data table to CSV", ["data", "csv"]),
    ],
)
def test_names_are_matched_whole_and_come_back_as_they_are_spelled(said, names):
    assert requests(said) == [("export", *names)]


@pytest.mark.parametrize("said", ["yeah", "Y", "Yes please!", "ok, do it", "Sure, refund it"])
def test_a_yes_stands_for_what_was_offered(said):
    assert requests(said, "Sorry. Shall I refund order A1?") == [("refund", "A1")]


@pytest.mark.parametrize(
    "said",
    ["no", "Yeah, no", "ok?", "Yes, but only if it is free", "OK, I'll keep waiting", "thanks"],
)
def test_less_than_a_plain_yes_agrees_to_nothing(said):
    assert requests(said, "Shall I refund order A1?") == []


@pytest.mark.parametrize(
    "said", ["ok thanks", "OK", "Okay, thank you!", "Thanks. Fine", "got it", "cool", "That's good"]
)
def test_an_acknowledgement_answers_no_question(said):
    assert requests(said, "Shall I refund A1?") == []
    assert latest(said, "Shall I refund A1?").ask_again
    assert passed_on(said) is None
    assert passed_on(said, choices=None) is None


def test_ok_is_an_answer_where_it_is_a_choice():
    assert passed_on("OK, thanks", choices=["ok", "skip"]) == "ok"


def latest(said, asked):
    return Reader(Situation(said, [], [], said, asked), VERBS, NAMES).latest()


@pytest.mark.parametrize("said", ["Hmm", "Yeah, no", "Is it done?", "Yes, and refund A2", "stop"])
def test_a_question_with_no_clear_answer_is_put_again_and_nothing_is_done(said):
    message = latest(said, "Sorry. Shall I refund A1?")
    assert message.ask_again == ask("Shall I refund A1? Say yes or no.")
    assert "request" not in [each.mood for each in message.clauses]


@pytest.mark.parametrize("said", ["No, never mind", "Never mind", "No, refund A2", "No, no rush"])
def test_a_no_closes_the_question_and_does_nothing_else(said):
    message = latest(said, "Shall I export data?")
    sure = [(e.mood, e.verb) for e in message.clauses if e.mood in ("request", "refusal")]
    assert (sure, message.ask_again) == ([("refusal", "export")], None)


def test_a_doubt_names_the_words_that_were_not_understood():
    assert latest("Refund A1, if you must", "").doubt == 'I did not understand "if you must".'
    assert latest("Refund A1, please", "").doubt == ""


def test_a_quotation_offers_nothing():
    assert requests("yes", 'You wrote "Shall I refund A1? Say so".') == []


def test_a_name_answers_which_and_a_log_offers_nothing():
    assert requests("it is order items", "Which table shall I export as CSV?") == [
        ("export", "order_items", "csv")
    ]
    assert requests("not A1", "Which order shall I refund?") == []
    assert requests("yes", "It ends:\n```text\nShall I refund A1?\n```") == []


def test_a_reply_says_each_thing_once_and_shows_markdown_as_text():
    text, action = compose("# ![x](y) <b>\x1b", ["Hi", "Hi", call("f")], None, call("f"))
    assert (text.text, action) == ("\\# !\\[x](y) \\<b>\n\nHi", call("f"))


def test_beside_another_call_a_question_does_not_end_the_turn():
    assert [each.text for each in compose(ask("Well?"), call("f"))] == ["Well?", None]


@pytest.mark.parametrize(
    ("facts", "words"),
    [
        ({"status": "done", "result": 1, "restarts": 1}, "began again, because its process"),
        ({"status": "cancelled", "cancelled_by": "operator"}, "An operator cancelled it."),
        ({"status": "cancelled", "log": "``\x00`\n# x"}, "````text\n```\n# x\n````"),
        (
            {"status": "done", "result": 1, "files": [{"path": "/a", "note": "Over 20 MiB."}]},
            "There is no download of /a. Over 20 MiB.",
        ),
    ],
)
def test_a_report_says_what_happened(facts, words):
    job = Exchange("work", {}, {"job_id": "job-1", **facts})
    [part] = JobRules("work", lambda args: "it", str).report(Situation("", [job], [job]))
    assert words in part.text


WORK = JobRules("work", lambda args: "the job", str)


@pytest.mark.parametrize("extra", [{"check_in": {"number": 1}}, {"emitted": ["A finding."]}])
def test_a_job_with_no_progress_has_started_and_is_then_under_way(extra):
    job = Exchange("work", {}, {"job_id": "job-1", "status": "in-progress"})
    now = Situation("", [job], [job], history=[job])
    now.history.append(WORK.report(now)[0].text)
    job.response |= extra
    assert (now.history[-1], WORK.report(now)[0].text) == (
        "The job has started.",
        "The job is under way.",
    )


def test_an_operators_question_is_not_shown():
    facts = {"status": "pending", "operator_only": True, "question_id": "q", "message": "Pay?"}
    job = Exchange("work", {}, {"job_id": "job-1", **facts})
    assert WORK.report(Situation("", [job], [job]))[0].text == "The job waits for an operator."


def test_a_restart_is_told_once_for_each_time():
    job = Exchange("work", {}, {"job_id": "job-1", "status": "in-progress", "progress": "50%"})
    history, told = [job], []
    for restarts in (1, 1, 2):
        job.response["restarts"] = restarts
        history.append(WORK.report(Situation("", [job], [job], history=history))[0].text)
        told.append("began again" in history[-1])
    assert told == [True, False, True]


def passed_on(said, question="It passed. Publish the app?", after="", **facts):
    """What `answer_job` gets when the agent has put the question and the user says this."""
    facts = {"choices": ["yes", "no"], "question_id": "q1", "message": question, **facts}
    job = Exchange("work", {}, {"job_id": "job-1", "status": "pending", **facts})
    put = WORK.question(Situation("", [job], [job]))
    asked = (put.function_call.args["question"] if put else "") + after
    now = Situation(said, [], [job], last_said=said, asked=asked)
    made = [each.function_call for each in compose(WORK.answer(now, understand(now, {})))]
    return next((each.args["answer"] for each in made if each and each.name == "answer_job"), None)


@pytest.mark.parametrize(
    ("answer", "wordings"),
    [
        ("yes", "YES!|yeah, go ahead|Sure, thanks|I approve|Publish it|Can you publish the app"),
        ("no", "No|nope|No thanks|Please don't|Don't publish it|No, do not publish|I refuse"),
        (None, "Yeah, no|ok?|Not yet|Thanks|Publish it tomorrow|Yes, if it is signed|Don't stop"),
        (None, "Did you publish it?|Publish the docs|Cancel|The app|Yes. Oops.|No, publish it"),
    ],
)
def test_a_jobs_question_gets_an_answer_only_from_words_that_mean_nothing_else(answer, wordings):
    said = wordings.split("|")
    assert {each: passed_on(each) for each in said} == dict.fromkeys(said, answer)


def test_a_check_in_does_not_put_a_question_again():
    facts = {"status": "pending", "question_id": "q1", "message": "Go?", "check_in": {}}
    job = Exchange("work", {}, {"job_id": "job-1", **facts})
    now = Situation("", [Exchange("keep_waiting", {}, {}), job], [job], history=[job])
    now.replied.append(Exchange("ask_user", WORK.question(now).function_call.args, {}))
    assert WORK.question(now) == call("keep_waiting")


def test_a_question_that_only_a_joining_call_has_got_is_put():
    first = Exchange("work", {}, {"job_id": "job-1", "status": "in-progress"})
    asks = {"status": "pending", "question_id": "q1", "message": "Go?", "elapsed_seconds": 2}
    joined = Exchange("work", {}, {"job_id": "job-1", **asks})
    assert WORK.question(Situation("", [joined], [first, joined])) == ask("The job asks: Go?")


def test_a_question_is_not_put_again_after_its_answer_was_refused():
    ids = {"job_id": "job-1", "question_id": "q1"}
    job = Exchange("work", {}, {**ids, "status": "pending", "message": "Go?"})
    refused = Exchange("answer_job", {**ids, "answer": "yes"}, {"error": "It is running."})
    assert WORK.question(Situation("", [refused], [job, refused])) is None


def test_an_answer_that_comes_too_late_is_told_so():
    job = Exchange("work", {}, {"job_id": "job-1", "status": "cancelled"})
    now = Situation("yes", [job], [job], last_said="yes", asked="The job asks: Go?")
    assert WORK.answer(now, understand(now, {})) == "The job no longer waits for that answer."


def test_other_kinds_of_question():
    assert passed_on("yeah", "Shall I cancel the old one?") == "yes"
    assert passed_on("US East, please", "Where?", choices=["eu", "us east"]) == "us east"
    assert passed_on("yes", "Where?", choices=["eu", "us east"]) is None
    assert passed_on("Spring Sale", "What is its title?", choices=None) == "Spring Sale"
    assert passed_on("Is it done?", "What is its title?", choices=None) is None


def test_a_yes_is_not_passed_on_if_it_answers_something_else_or_only_an_operator_may():
    assert passed_on("yes", after="\nShall I cancel the job?") is None
    assert passed_on("yes", operator_only=True) is None


def test_a_wish_with_no_verb_covers_each_name():
    assert requests("I need it in CSV and order items") == [(None, "csv"), (None, "order_items")]
