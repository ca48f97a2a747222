"""Pytest fixtures. Nothing loads them until a conftest.py names this module in `pytest_plugins`."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import urlsplit

import pytest
from google import genai
from google.adk.models import BaseLlm, Gemini

from .. import _engine
from .._engine import settings
from ._gemini import MockGemini


@pytest.fixture
def mock_gemini() -> Iterator[Callable[..., MockGemini]]:
    """Makes `MockGemini` models, and verifies each when the test ends."""
    made: list[MockGemini] = []

    def make(*steps: Any, then: Any = None) -> MockGemini:
        made.append(MockGemini(*steps, then=then))
        return made[-1]

    yield make
    for model in made:
        model.verify()


@pytest.fixture
def job_store(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Path]:
    """A real, empty job store for this test alone. Gives the path of its SQLite file."""
    path = tmp_path / "longrun.db"
    _engine.close()
    monkeypatch.setenv("LONGRUN_DATABASE_URL", str(path))
    monkeypatch.setenv("LONGRUN_ENQUEUE_ONLY", "false")
    with settings.for_one_test():
        yield path
        _engine.close()


@pytest.fixture
def no_real_models(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """Fails the test if it calls one of ADK's real models, even from inside a job.

    Gemini is allowed when its base URL is on loopback, as with `MockGemini.serve`.
    """
    attempts: list[str] = []
    real_init = genai.Client.__init__

    def refuse(what: str) -> NoReturn:
        attempts.append(what)
        raise RuntimeError(f"This test tried to reach {what}. Give the agent a MockGemini.")

    def guarded_init(client: genai.Client, **options: Any) -> None:
        http = options.get("http_options")
        url = http.get("base_url") if isinstance(http, dict) else getattr(http, "base_url", None)
        host = urlsplit(url or os.environ.get("GOOGLE_GEMINI_BASE_URL", "")).hostname
        switches = ("GOOGLE_GENAI_USE_ENTERPRISE", "GOOGLE_GENAI_USE_VERTEXAI")
        on_vertex = options.get("vertexai") or options.get("enterprise")
        on_vertex = on_vertex or any(
            os.getenv(each, "").lower() in ("1", "true") for each in switches
        )
        if on_vertex or host not in ("127.0.0.1", "localhost", "::1"):
            refuse("the real Gemini")
        real_init(client, **options)

    def guard(kind: type[BaseLlm]) -> None:
        if kind.__module__.startswith("google.adk") and not issubclass(kind, Gemini):
            monkeypatch.setattr(
                kind, "generate_content_async", lambda model, *_, **__: refuse(model.model)
            )

    monkeypatch.setattr(genai.Client, "__init__", guarded_init)
    kinds = BaseLlm.__subclasses__()
    while kinds:
        kind = kinds.pop()
        guard(kind)
        kinds += kind.__subclasses__()
    # ADK imports other providers' classes on first use.
    monkeypatch.setattr(BaseLlm, "__pydantic_init_subclass__", classmethod(guard), raising=False)
    yield
    if attempts:
        pytest.fail(f"This test tried to reach {attempts[0]}.")
