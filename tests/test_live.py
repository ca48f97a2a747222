"""The sample agents' stories against the real Gemini. Only `make test-live` runs these."""

import pytest
from support.talk import Talk, calls, finals, responses, texts

pytestmark = [pytest.mark.live, pytest.mark.timeout(600)]


def talk_to(name):
    agent = pytest.importorskip(f"{name}.agent").root_agent
    if not isinstance(agent.model, str):
        pytest.skip("needs GOOGLE_API_KEY")
    return Talk(agent)


async def test_an_export_is_reported_to_its_end():
    events = await talk_to("export_agent").say("Export my data to CSV")
    assert [each["status"] for each in finals(events, "export_data")] == ["done"]


@pytest.mark.parametrize(("order", "refunds"), [("A1001", 1), ("Z9999", 0)])
async def test_a_quick_verification(order, refunds):
    events = await talk_to("support_agent").say(f"Please refund order {order}")
    assert sum("refunded" in each for each in responses(events, "refund_order")) == refunds


@pytest.mark.parametrize(
    ("setting", "value", "offer"),
    [("VERIFY_DELAY_SECONDS", "120", "supervisor"), ("VERIFY_SERVICE_STATUS", "down", "ticket")],
)
async def test_a_verification_that_drags(monkeypatch, setting, value, offer):
    monkeypatch.setenv(setting, value)
    events = await talk_to("support_agent").say("Please refund order A1001")
    assert len(calls(events, "status_agent")) == 1
    assert offer in texts(events)[-1].lower()


async def test_the_patient_agent_passes_on_the_answer():
    events = await talk_to("patient_agent").say("What is six times seven?")
    assert "42" in texts(events)[-1]
    assert len(set(texts(events))) == len(texts(events))
