"""A web app with its own sign-in and tenants, whose buttons start an agent's jobs.

A button starts a research pipeline, a manager approves its purchase from an inbox, and a settings
page sets a daily digest. It needs no API key. It prints an access code for each person:

    python samples/research_desk.py

With DATABASE_URL=postgresql+psycopg://... in both shells, the jobs run on a worker:

    python samples/research_desk.py
    adk-longrun worker samples/research_desk.py

Set SECRET_KEY to keep people signed in through a restart, and on several replicas.
"""

import asyncio
import datetime
import hmac
import os
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from html import escape
from typing import Annotated, Any

import uvicorn
from dotenv import load_dotenv
from fastapi import Cookie, Depends, FastAPI, Form, Header, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from google.adk.agents import Agent, SequentialAgent
from google.adk.apps.app import App, EventsCompactionConfig
from google.adk.artifacts import FileArtifactService
from google.adk.runners import Runner
from google.adk.sessions import DatabaseSessionService
from google.adk.tools import FunctionTool, ToolContext
from google.genai import types

from adk_longrun import Harness, JobAgent, JobError, Jobs, JobTools, Timers, background, configure
from adk_longrun.http import router
from adk_longrun.offline import Commands, Reply, Situation, call, choose_model

load_dotenv()
DATABASE_URL = os.environ.get("DATABASE_URL")
SECRET_KEY = os.environ.get("SECRET_KEY") or secrets.token_hex(32)
DAY_SECONDS = 24 * 3600
DIGEST = "Write my daily digest."


# People and tenants. Your app has these in its database.


@dataclass(frozen=True)
class Person:
    id: str
    org: str
    is_manager: bool = False


PEOPLE = {
    person.id: person
    for person in [
        Person("acme-analyst", "acme"),
        Person("acme-manager", "acme", is_manager=True),
        Person("globex-analyst", "globex"),
        Person("globex-manager", "globex", is_manager=True),
    ]
}

configure(tenant=lambda context: PEOPLE[context.user_id].org)
if DATABASE_URL:
    configure(database_url=DATABASE_URL, enqueue_only=True)


# Tools


async def slow_service(work: str, topic: str) -> None:
    """Stands in for a search engine, a data vendor and a typesetter."""
    print(f"{work}: {topic!r}", flush=True)
    await asyncio.sleep(4)


async def search(topic: str) -> str:
    """Search the free sources. It is safe to repeat."""
    await slow_service("Searching", topic)
    return f"Found 12 articles on {topic}."


async def buy_data(topic: str) -> str:
    """Buy market data. A manager must approve each purchase."""
    await slow_service("Buying data", topic)
    return f"Bought five years of prices for {topic}."


async def make_report(topic: str, tool_context: ToolContext) -> str:
    """Make a report of the findings. It is safe to repeat."""
    await slow_service("Typesetting", topic)
    state = tool_context.state
    report = f"# {topic}\n\n{state['searcher']}\n\n{state['buyer']}\n"
    file = types.Part.from_bytes(data=report.encode(), mime_type="text/markdown")
    await tool_context.save_artifact("report.md", file)
    return f"The report on {topic} is ready."


async def recent_research(tool_context: ToolContext) -> list[str]:
    """List the research that this user has asked for in the last day."""
    jobs = await Jobs().list(
        app=app.name, user=tool_context.user_id, function="research", newer_than_seconds=DAY_SECONDS
    )
    return [f"{job['args']['request']} ({job['status']})" for job in jobs]


# What stands in for the models when there is no API key


def call_and_report(tool: str) -> Callable[[Situation], Reply]:
    def rules(now: Situation) -> Reply:
        response = now.calls[-1].response if now.calls else {}
        error = response.get("error", "")
        if not response or "outcome is unknown" in error:  # A restart has cut the call off.
            return call(tool, topic=now.last_said)
        return f"{tool} did not run. {error}" if error else str(response["result"])

    return rules


class DeskCommands(Commands):
    def decide(self, now: Situation) -> Reply | None:
        firings = [each for news in now.news for each in news.response.get("emitted", [])]
        is_due = any(firing["note"] == DIGEST for firing in firings)
        return call("recent_research") if is_due else None


# Agents


def step(name: str, instruction: str, tool: FunctionTool) -> Agent:
    model = choose_model(call_and_report(tool.name), announce=False)
    return Agent(name=name, model=model, instruction=instruction, tools=[tool], output_key=name)


pipeline = SequentialAgent(
    name="research",
    description="Research a topic and write a report. The request is the topic.",
    sub_agents=[
        step("searcher", "Search for the topic, and sum up what you find.", FunctionTool(search)),
        step(
            "buyer",
            "Buy data on the topic, and sum it up. If that is refused, say so.",
            FunctionTool(buy_data, require_confirmation=True),
        ),
        step("writer", "Make the report, and say that it is ready.", FunctionTool(make_report)),
    ],
)

desk = JobAgent(
    name="desk",
    description="Researches topics, and sends a daily digest.",
    model=choose_model(DeskCommands({"research {request...=solar power}": "research"})),
    instruction="You run a research desk. For a digest, call recent_research and sum it up.",
    tools=[
        # With operator_only, neither the user nor the model can approve the purchase.
        background(pipeline, 0, restartable=True, operator_only=True, per_tenant=2, max_attempts=5),
        recent_research,
        Timers(),
        JobTools(),
    ],
)

app = App(
    name="research_desk",
    root_agent=desk,
    # The digest's conversation never ends, so ADK summarises its older turns.
    events_compaction_config=EventsCompactionConfig(
        compaction_interval=10, overlap_size=0, token_threshold=8000, event_retention_size=10
    ),
)

runner = Runner(
    app=app,
    session_service=DatabaseSessionService(DATABASE_URL or "sqlite+aiosqlite:///desk.db"),
    artifact_service=FileArtifactService("desk_files"),  # Replicas need a shared one.
)
harness = Harness(runner)


# Sign-in. Replace this part with your own.


def signature(text: str) -> str:
    return hmac.new(SECRET_KEY.encode(), text.encode(), "sha256").hexdigest()


def new_code(person: Person) -> str:
    text = f"{person.id}:{int(time.time()) + DAY_SECONDS}"
    return f"{text}:{signature(text)}"


def owner_of(code: str) -> Person | None:
    text, _, given = code.rpartition(":")
    if not hmac.compare_digest(given.encode(), signature(text).encode()):
        return None
    person_id, _, expires = text.rpartition(":")
    return PEOPLE.get(person_id) if time.time() < int(expires) else None


def signed_in(desk_code: Annotated[str, Cookie()] = "") -> Person:
    person = owner_of(desk_code)
    if person is None:
        raise HTTPException(303, headers={"Location": "/sign-in"})
    return person


def refuse_other_sites(request: Request, sec_fetch_site: Annotated[str, Header()] = "") -> None:
    """Another site must not press our buttons with a visitor's cookie."""
    if request.method != "GET" and sec_fetch_site not in ("", "same-origin"):
        raise HTTPException(403, "This request came from another site.")


User = Annotated[Person, Depends(signed_in)]
Field = Annotated[str, Form(max_length=200)]


def user_id(user: User) -> str:
    return user.id


web = FastAPI(dependencies=[Depends(refuse_other_sites)])
web.include_router(router(harness, user=user_id, page=True), prefix="/chat")


@web.get("/sign-in")
def sign_in_page() -> Response:
    return page("Sign in", form("/sign-in", field("Access code", "code", "password"), "Sign in"))


@web.post("/sign-in")
def sign_in(code: Field, request: Request) -> Response:
    code = code.strip()
    if owner_of(code) is None:
        return page("Sign in", "<p>That code is wrong, or has expired.</p>", 401)
    response = go_to("/")
    is_https = request.url.scheme == "https"
    response.set_cookie("desk_code", code, httponly=True, samesite="lax", secure=is_https)
    return response


# The button


@web.get("/")
def home(user: User) -> Response:
    return page(f"Research for {user.org}", form("/research", field("Topic", "topic"), "Start"))


@web.post("/research")
async def start_research(topic: Field, user: User) -> Response:
    if not topic.strip():
        raise JobError("Give a topic.")
    conversation = await harness.open(user_id=user.id)
    await conversation.start("research", request=topic)
    return go_to(f"/chat/#/chat/{app.name}/{conversation.session_id}")


# The manager's inbox


async def open_questions(user: User) -> dict[str, dict[str, Any]]:
    """`Jobs()` reaches every tenant's jobs, so both routes go through this filter."""
    if not user.is_manager:
        raise HTTPException(403, "Only a manager has an inbox.")
    jobs = await Jobs().list(app=app.name, tenant=user.org, function="research", state="pending")
    return {job["job_id"]: job for job in jobs}


Inbox = Annotated[dict[str, dict[str, Any]], Depends(open_questions)]


@web.get("/inbox")
def show_inbox(inbox: Inbox) -> Response:
    items = [
        f"""<h2>From {escape(job["user"])}</h2>
        <form method="post" action="/inbox/{job_id}">
          <p>{escape(job["message"])}</p>
          <input type="hidden" name="question_id" value="{escape(job["question_id"])}">
          <button name="answer" value="yes">Approve</button>
          <button name="answer" value="no">Refuse</button>
        </form>"""
        for job_id, job in inbox.items()
    ]
    return page("Inbox", "".join(items) or "<p>Nothing is waiting.</p>")


@web.post("/inbox/{job_id}")
async def answer_question(
    job_id: str, question_id: Field, answer: Field, inbox: Inbox, user: User
) -> Response:
    if job_id not in inbox:
        raise HTTPException(404, "That question is not in your inbox.")
    await Jobs().resolve(job_id, answer, question_id, who=user.id)
    return go_to("/inbox")


# The daily digest


async def digest_timers(user: Person) -> list[dict[str, Any]]:
    jobs = await Jobs().list(0, app=app.name, user=user.id, session="digest", function="set_timer")
    return [job for job in jobs if job["args"]["note"] == DIGEST]


@web.get("/settings")
async def show_settings(user: User) -> Response:
    fields = field("Time", "at", "time", "08:00") + field("Time zone", "timezone", value="UTC")
    body = form("/settings/digest", fields, "Save")
    for timer in await digest_timers(user):
        body += form("/settings/no-digest", f"<p>{escape(timer['message'])}</p>", "Turn off")
    return page("Daily digest", body)


@web.post("/settings/digest")
async def set_digest(at: Annotated[datetime.time, Form()], timezone: Field, user: User) -> Response:
    conversation = await harness.open(user_id=user.id, session_id="digest")
    try:
        cron = f"{at.minute} {at.hour} * * *"
        timer = await conversation.start("set_timer", note=DIGEST, cron=cron, timezone=timezone)
    finally:
        await conversation.close()  # The timer goes on, and wakes the session when it is due.
    # The old timer goes last, so that a mistake in the form leaves it as it was.
    await cancel_digests(user, but=timer["job_id"])
    return go_to("/settings")


@web.post("/settings/no-digest")
async def stop_digest(user: User) -> Response:
    await cancel_digests(user)
    return go_to("/settings")


async def cancel_digests(user: Person, but: str | None = None) -> None:
    for timer in await digest_timers(user):
        if timer["job_id"] != but:
            await Jobs().cancel(timer["job_id"], by="user")


# HTML


@web.exception_handler(JobError)
def show_mistake(request: Request, error: JobError) -> Response:
    return page("That did not work", f"<p>{escape(str(error))}</p>", 400)


def page(title: str, body: str, status: int = 200) -> Response:
    html = f"""<!doctype html>
    <html lang="en">
    <meta name="viewport" content="width=device-width">
    <title>{escape(title)}</title>
    <body style="font: 1rem/2 system-ui; max-width: 40rem; margin: 2rem auto; padding: 0 1rem">
    <nav>
      <a href="/">Research</a> · <a href="/chat/">Chat</a> · <a href="/inbox">Inbox</a> ·
      <a href="/settings">Settings</a>
    </nav>
    <h1>{escape(title)}</h1>
    {body}"""
    return HTMLResponse(html, status, {"X-Frame-Options": "DENY"})


def form(action: str, fields: str, button: str) -> str:
    return f'<form method="post" action="{action}">{fields}<button>{button}</button></form>'


def field(label: str, name: str, kind: str = "text", value: str = "") -> str:
    return f'<label>{label} <input name="{name}" type="{kind}" value="{value}" required></label> '


def go_to(url: str) -> Response:
    return RedirectResponse(url, 303)


if __name__ == "__main__":
    print("Sign in with one of these access codes:")
    for each in PEOPLE.values():
        print(f"  {new_code(each)}")
    uvicorn.run(web, port=int(os.environ.get("PORT", "8000")), timeout_graceful_shutdown=5)
