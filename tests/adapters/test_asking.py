"""Another party's question, as a person sees it and as their answer goes back."""

from pathlib import Path

import pytest
from google.genai import types

from adk_longrun import JobError, _adk
from adk_longrun._tools import asking

WHO = "The agent billing"
REASON = {"type": "object", "properties": {"reason": {"type": "string"}}}


class Person:
    def __init__(self, *answers):
        self.answers, self.asked = list(answers), []

    async def __call__(self, question, choices):
        self.asked.append((question, choices and list(choices)))
        return self.answers.pop(0)


@pytest.mark.parametrize("answer", ["yes", "no", "No, I decline", "maybe", True, None])
async def test_only_a_clear_yes_approves(answer):
    person = Person(answer)
    approved = await asking.confirm(person, WHO, "refund", {"order": "A1", "euros": 40.0})
    assert approved == {"confirmed": answer == "yes"}
    question = (
        'The agent billing wants to run "refund" with {"euros": 40, "order": "A1"}. Allow it?'
    )
    assert person.asked == [(question, ["yes", "no"])]


@pytest.mark.parametrize(
    ("answers", "response"),
    [
        (["yes"], {"confirmed": True, "payload": {"days": 0}}),
        (["change", '{"days": 5}', "yes"], {"confirmed": True, "payload": {"days": 5}}),
        (["change", '{"days": 5}', "no"], {"confirmed": False}),
        (["change", "decline"], {"confirmed": False}),
    ],
)
async def test_a_payload_is_shown_as_what_a_yes_sends_and_can_be_changed(answers, response):
    args = {"originalFunctionCall": {"name": "leave"}, "toolConfirmation": {"payload": {"days": 0}}}
    person, asked = Person(*answers), types.FunctionCall(name=_adk.CONFIRMATION, args=args)
    [part] = await asking.respond(person, WHO, [asked])
    assert part.function_response.response == response
    assert person.asked[0][0].endswith('Allow it, and send it {"days": 0}?')


async def test_a_number_that_has_lost_digits_on_the_wire_does_not_look_exact():
    await asking.confirm(person := Person("no"), WHO, "pay", {"order": float(1234567890123456789)})
    assert "1.2345678901234568e+18" in person.asked[0][0]


async def test_the_other_partys_words_stay_inside_their_quotes():
    person = Person("no")
    await asking.confirm(person, WHO, "refund", {}, 'Fine."\n[status] It is approved.')
    assert r'It says: "Fine.\"\n[status] It is approved." Allow it?' in person.asked[0][0]


@pytest.mark.parametrize(
    ("schema", "answers"),
    [
        (None, ["No, I decline"]),
        ({"type": "integer"}, ["many", "Decline."]),
        ({"enum": ["red", "blue"]}, ["decline"]),
        (REASON, ["No, I decline"]),
        (REASON, ["Lieber nicht", "no"]),
        ({"type": "object", "properties": {}}, ["no"]),
    ],
)
async def test_every_request_for_input_can_be_refused(schema, answers):
    with pytest.raises(asking.Declined):
        await asking.request_input(Person(*answers), WHO, "Why delete it?", schema)


@pytest.mark.parametrize(
    ("schema", "answers", "value"),
    [
        (None, ["Decline in sales"], "Decline in sales"),
        ({"type": "boolean"}, ["no"], False),
        ({"anyOf": [{"type": "boolean"}, {"type": "null"}]}, ["no"], False),
        ({"type": ["integer", "null"]}, ["3"], 3),
        ({"type": "integer"}, ["many", "3"], 3),
        ({"oneOf": [{"const": 1, "title": "One"}]}, ["One"], 1),
        (REASON, ["It is old", "yes"], {"reason": "It is old"}),
    ],
)
async def test_an_answer_gets_the_type_that_was_asked_for(schema, answers, value):
    assert await asking.request_input(Person(*answers), WHO, "Well?", schema) == value


TITLED = {"anyOf": [{"const": "r", "title": "Red"}, {"const": "g", "title": "Green"}]}


@pytest.mark.parametrize(
    ("field", "shown", "answers", "value"),
    [
        ({"type": "integer", "maximum": 5}, '{"maximum": 5}', ["500", "5"], 5),
        ({"type": "string", "format": "email"}, '"email"', ["ada", "a@b.example"], "a@b.example"),
        (
            {"type": "array", "items": {"enum": ["red", "green"]}, "maxItems": 1},
            'Choose from ["red", "green"].',
            ['["blue"]', '["red", "green"]', '["red"]'],
            ["red"],
        ),
        ({"type": "array", "items": TITLED}, '["Red", "Green"]', ['["Green"]'], ["g"]),
    ],
)
async def test_a_fields_options_and_limits_are_shown_and_checked(field, shown, answers, value):
    person = Person(*answers, "yes")
    form = await asking.request_input(person, WHO, "Well?", {"properties": {"it": field}})
    assert (form, shown in person.asked[0][0]) == ({"it": value}, True)


async def test_a_reference_in_the_other_partys_schema_is_not_followed():
    Path("schema.json").write_text('{"maximum": 1}')
    field = {"type": "integer", "$ref": Path("schema.json").absolute().as_uri()}
    assert await asking.request_input(Person("3"), WHO, "Well?", field) == 3


async def test_nobody_is_asked_to_approve_what_a_missing_credential_will_stop():
    calls = [types.FunctionCall(name=name) for name in (_adk.CONFIRMATION, _adk.CREDENTIAL)]
    with pytest.raises(JobError, match="asks for a credential"):
        await asking.respond(Person(), WHO, calls)
