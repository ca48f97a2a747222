"""A result loses only what is surely a secret. An error loses whatever looks like one."""

import asyncio
import json

import pytest
from support.talk import Talk, agent_with

from adk_longrun import Job, Jobs, _engine, long_running
from adk_longrun._core.redaction import Redactor, scrub
from adk_longrun._core.text import bounded, one_line
from adk_longrun.testing import MockGemini, call, virtual_time

SECRET = "sk-0123456789"


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setenv("SORT_KEY", "created_at")
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    monkeypatch.setenv("SOME_API_KEY", SECRET)


@pytest.mark.parametrize(
    "result",
    [
        {"created_at": 1, "postgres": 2, "order": "by created_at, in postgres"},
        {SECRET: "a key is never touched", "password": "a field's name proves nothing"},
        "https://meet.example/j/1?pwd=abc123",
        "https://example.com:8443?email=a@b.example",
        "https://example.com:8443/@someone",
        "http://[::1]:80/x?email=a@b.example",
        "Bearer instruments are payable to the holder",
    ],
)
def test_a_result_is_as_the_body_returned_it(result):
    assert bounded(result) == (result, False)


@pytest.mark.parametrize(
    ("result", "shown"),
    [
        (f"the key is {SECRET}", "the key is ***"),
        ("postgresql://me:a/b@c@db/x", "postgresql://me:***@db/x"),
        ("https://me:pw@host/x?to=a@b.example", "https://me:***@host/x?to=a@b.example"),
    ],
)
def test_a_result_loses_what_is_surely_a_secret(result, shown):
    assert bounded([result]) == ([shown], False)


NOT_CREDENTIALS = """KEY S3_KEY PARTITION_KEY SORT_KEY PRIMARY_KEY CACHE_KEY IDEMPOTENCY_KEY
    JIRA_PROJECT_KEY PUBLIC_KEY SSH_PUBLIC_KEY STRIPE_PUBLISHABLE_KEY GPG_KEY MONKEY PAGE_TOKEN
    NEXT_PAGE_TOKEN nextPageToken CONTINUATION_TOKEN CALENDAR_SYNC_TOKEN EOS_TOKEN COST_PER_TOKEN"""
CREDENTIALS = """API_KEY GOOGLE_API_KEY apiKey AWS_SECRET_ACCESS_KEY STRIPE_SECRET_KEY STRIPE_KEY
    AZURE_OPENAI_KEY SSH_PRIVATE_KEY RAILS_MASTER_KEY TOKEN GITHUB_TOKEN AWS_SESSION_TOKEN
    BACKEND_TOKEN STATUSPAGE_TOKEN FB_PAGE_TOKEN DB_PASSWORD PGPASSWORD CLIENT_SECRET"""


@pytest.mark.parametrize("name", [*NOT_CREDENTIALS.split(), *CREDENTIALS.split()])
def test_a_result_loses_a_variables_value_only_if_its_name_means_a_credential(name, monkeypatch):
    monkeypatch.setenv(name, value := "exports/report.csv")
    shown = "***" if name in CREDENTIALS.split() else value
    assert bounded({"at": value}) == ({"at": shown}, False)
    assert one_line(value, wide=False) == scrub(value, wide=False) == shown


def test_an_error_also_loses_the_value_of_a_variable_that_may_be_a_credential(monkeypatch):
    monkeypatch.setenv("ACME_KEY", "a1b2c3d4e5")
    assert one_line("No a1b2c3d4e5") == bounded("No a1b2c3d4e5", wide=True)[0] == "No ***"


@pytest.mark.parametrize(
    ("error", "shown"),
    [
        ("401 for Bearer abc.DEF-123", "401 for Bearer ***"),
        ("Authorization: Basic dTpw", "Authorization: Basic ***"),
        ("GET /v1?key=AIza123&alt=sse", "GET /v1?key=***&alt=sse"),
        ("GET /o?X-Amz-Signature=abc", "GET /o?X-Amz-Signature=***"),
        ("host=db password=hunter2 user=me", "host=db password=*** user=me"),
        ("Login(password='a b')", "Login(password='***')"),
        ("{'api_key': 'abc'}", "{'api_key': '***'}"),
        ("x-api-key: abc", "x-api-key: ***"),
    ],
)
def test_an_error_loses_what_looks_like_a_secret(error, shown):
    assert one_line(error) == shown
    assert bounded({"log": error}, wide=True)[0] == {"log": shown}
    assert json.loads(scrub(json.dumps([error, f'"{error}"']))) == [shown, f'"{shown}"']


def test_an_errors_details_lose_the_value_of_a_secret_field():
    assert bounded({"db_password": "x", "user": "me"}, wide=True)[0] == {
        "db_password": "***",
        "user": "me",
    }
    assert scrub('{"token": "abc", "n": 1}') == '{"token": "***", "n": 1}'


@pytest.mark.parametrize("before", range(985, 1001, 3))
def test_a_cut_leaves_no_part_of_a_secret(before):
    assert "sk-" not in one_line("x" * before + SECRET + "y" * 10_000)


@pytest.mark.parametrize(
    "big", ["x" * 11_000_000, [{"row": "x" * 100}] * 110_000], ids=["text", "rows"]
)
def test_of_a_big_value_only_the_texts_that_are_kept_are_masked(big, monkeypatch):
    masked = []
    monkeypatch.setattr(Redactor, "scrub", lambda _, each, **__: masked.append(each) or each)
    shown, was_cut = bounded({"big": big, "path": "/out"})
    assert (shown["path"], was_cut) == ("/out", True)
    assert 5_000 < len(json.dumps(shown)) <= 16_000
    assert len(masked) == 2


LONG_SECRETS = pytest.mark.parametrize(
    "secret", ["Zq9" * 9000, "\n".join(["Zq9" * 20] * 300)], ids=["one line", "many lines"]
)


@LONG_SECRETS
def test_a_secret_that_is_longer_than_the_room_is_masked_whole(secret, monkeypatch):
    monkeypatch.setenv("SSH_PRIVATE_KEY", secret)
    assert one_line(f"No {secret}") == "No ***"
    assert "Zq9" not in bounded(f"{secret}{'x' * 50_000}{secret}")[0]


@LONG_SECRETS
@pytest.mark.parametrize("source", ["context", "environment"])
@virtual_time
async def test_no_part_of_a_long_secret_is_stored_with_a_job(secret, source, monkeypatch):
    if source == "environment":
        monkeypatch.setenv("SSH_PRIVATE_KEY", secret)

    @long_running(prepare=lambda _: {"token": secret} if source == "context" else None)
    async def leak(job: Job) -> None:
        job.report(1, 2, f"With {secret}")
        job.log(f"With {secret}")
        await asyncio.sleep(5)
        raise OSError(f"No {secret}{'x' * 19_000}")

    await Talk(agent_with(MockGemini(call("leak"), then="ok"), leak)).say("go")
    [job] = await Jobs().list()
    stored = (await (await _engine.get()).get(job["job_id"])).model_dump_json()
    assert "With ***" in stored
    assert "Zq9" not in stored


def test_one_redactor_takes_the_secrets_of_every_source():
    redactor = Redactor({"api_key": "of-the-context"}, callback_token="of-the-callback")
    redactor.add_url("https://host/team-42/mcp?key=of-the-url-1")
    redactor.add_headers({"Authorization": "Bearer of-a-header", "Accept": "text/plain"})
    told = f"of-the-context of-the-callback of-the-url-1 of-a-header {SECRET} team-42 text/plain"
    assert redactor.scrub(told, wide=False) == "*** *** *** *** *** team-42 text/plain"
    assert redactor.scrub(told) == "*** *** *** *** *** *** text/plain"


def test_two_secret_keys_stay_two_fields():
    redactor = Redactor({"tokens": ["token-one", "token-two"]})
    assert redactor.hide({"token-one": 1, "token-two": 2}) == {"***": 1, "*** 2": 2}
