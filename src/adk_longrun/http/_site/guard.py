"""Keeps other sites, and other machines, away from a server that has one all-powerful user."""

import hashlib
import ipaddress
import re
import secrets
from urllib.parse import urlsplit

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .._bodies import MAX_ANSWER_BYTES, Body, read_json
from .._page import HEADERS

_COOKIE = "adk_longrun"
#: The page asks for a token only when it gets this.
_CHALLENGE = {"WWW-Authenticate": 'Bearer realm="adk-longrun"'}
_CALLBACK = re.compile(r"(/apps/[^/]+)?/callbacks/[^/]+")
_NEEDS_NO_TOKEN = re.compile(r"/(sign-in|longrun/static/[\w.]+)?")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Guard:
    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._token = token

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        refusal = self._refusal(Request(scope)) if scope["type"] == "http" else None
        app = self._app
        if refusal:
            status, detail = refusal
            app = JSONResponse({"detail": detail}, status, _CHALLENGE if status == 401 else None)
        await app(scope, receive, send_with_headers)

    def _refusal(self, request: Request) -> tuple[int, str] | None:
        path = request.scope["path"]
        host = request.headers.get("host", "")
        if request.method == "POST" and _CALLBACK.fullmatch(path):
            return None
        origin = request.headers.get("origin")
        if origin not in (None, f"http://{host}", f"https://{host}"):
            return 403, "Requests from other sites are refused."
        if self._token is None:
            # Another site can point a name of its own at this address, and pass as same-origin.
            if not is_loopback(_name_in(host)):
                return 403, "Use localhost as the host, or start the server with a token."
        elif not (_NEEDS_NO_TOKEN.fullmatch(path) or _has_token(request, self._token)):
            return 401, "Sign in, or send the token as Authorization: Bearer."
        return None


class _SignIn(Body):
    token: str


def sign_in_route(token: str | None) -> APIRouter:
    routes = APIRouter()

    @routes.post("/sign-in", status_code=204)
    async def sign_in(request: Request, response: Response) -> None:
        """Trade the token for a cookie, since a browser's event streams cannot send headers."""
        given = await read_json(request, _SignIn, MAX_ANSWER_BYTES)
        if token is None or not _same(given.token.strip(), token):
            raise HTTPException(401, "That is not this server's token.", _CHALLENGE)
        secure = request.url.scheme == "https"
        response.set_cookie(
            _COOKIE, _cookie(token), httponly=True, samesite="strict", secure=secure
        )

    return routes


def _name_in(host: str) -> str:
    try:
        return urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return ""


def _has_token(request: Request, token: str) -> bool:
    header = request.headers.get("authorization", "")
    cookie = request.cookies.get(_COOKIE, "")
    return _same(header, f"Bearer {token}") or _same(cookie, _cookie(token))


def _cookie(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()


def _same(given: str, expected: str) -> bool:
    return secrets.compare_digest(given.encode(), expected.encode())
