"""Runs `replica_agent.py` as servers and workers that share a store and their sessions."""

import json
import shutil
import sys
from pathlib import Path

import httpx
from google.adk.sessions import DatabaseSessionService

from .postgres import free_port
from .processes import ROOT
from .serving import eventually


class Cluster:
    def __init__(self, processes, sessions_url, mode="on_turn"):
        self.processes, self.sessions_url, self.mode = processes, sessions_url, mode
        self.client = httpx.AsyncClient(timeout=90)
        self.sessions = DatabaseSessionService(sessions_url)
        Path("agents/replica").mkdir(parents=True)
        shutil.copy(ROOT / "tests/support/replica_agent.py", "agents/replica/agent.py")
        Path("evidence.log").touch()

    async def __aenter__(self):
        await self.sessions.list_sessions(app_name="app", user_id="u")  # This makes the tables.
        return self

    async def __aexit__(self, *error):
        await self.client.aclose()
        await self.sessions.close()

    def replica(self, port=None, **settings):
        port = port or free_port()
        command = [sys.executable, "agents/replica/agent.py", port, self.sessions_url, self.mode]
        process = self.processes.start(*command, PYTHONPATH="agents", **settings)
        process.port, process.url = port, f"http://127.0.0.1:{port}"
        return process

    def worker(self):
        return self.processes.start("adk-longrun", "worker", "agents")

    async def ready(self, *replicas):
        await eventually(lambda: all("Uvicorn running" in each.output for each in replicas), 150)
        return replicas

    async def session(self):
        return (await self.sessions.create_session(app_name="app", user_id="u")).id

    async def post(self, replica, session, text, key=None):
        url, headers = f"{replica.url}/sessions/{session}/messages", {"Idempotency-Key": key}
        response = await self.client.post(url, json={"text": text}, headers=key and headers)
        assert response.status_code == 202, response.text

    async def run(self, replica, session, text):
        url = f"{replica.url}/sessions/{session}/run"
        return (await self.client.post(url, params={"text": text})).status_code

    async def stored(self, session):
        found = await self.sessions.get_session(app_name="app", user_id="u", session_id=session)
        return found.events

    def evidence(self, what, mentioning=""):
        lines = Path("evidence.log").read_text().split("\n")[:-1]
        notes = (json.loads(line) for line in lines if mentioning in line)
        return [note for note in notes if note["what"] == what]

    def errors(self):
        lines = (line for each in self.processes.started for line in each.output.splitlines())
        return [line for line in lines if "Stale" in line or "modified in storage" in line]
