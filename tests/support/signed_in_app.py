"""A shop's own site, with the parrot's chat behind its sign-in. Run it beside `parrot/`."""

import sys

import uvicorn
from fastapi import FastAPI, HTTPException, Request
from fastapi.responses import HTMLResponse, RedirectResponse
from google.adk.runners import InMemoryRunner
from parrot.agent import root_agent

from adk_longrun import Harness
from adk_longrun.http import router

app = FastAPI()


@app.get("/login")
def login(name: str = ""):
    response = RedirectResponse("/help/chat") if name else HTMLResponse("<h1>Who are you?</h1>")
    response.set_cookie("name", name)
    return response


def current_user(request: Request):
    if name := request.cookies.get("name"):
        return name
    raise HTTPException(303, headers={"Location": "/login"})


harness = Harness(InMemoryRunner(root_agent, app_name="shop_assistant"))
app.include_router(router(harness, user=current_user, page=True), prefix="/help/chat")

if __name__ == "__main__":
    uvicorn.run(app, port=int(sys.argv[1]), timeout_graceful_shutdown=1)
