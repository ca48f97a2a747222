"""One job beside pydantic-ai-harness's `BackgroundTools`, both through real Gemini clients."""

import asyncio
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from google.adk.agents import Agent
from google.adk.runners import InMemoryRunner
from google.adk.tools import LongRunningFunctionTool

from adk_longrun import JobAgent, long_running
from adk_longrun._execution import telemetry

from . import latency
from .apart import command
from .common import drain, median_ms, message, new_session, row, spread

PEER = ["pydantic-ai-harness==0.81.0", "pydantic-ai-slim[google]==2.81.0"]
SAMPLES = 40
requests = []
ends = []


class Gemini(BaseHTTPRequestHandler):
    """It notes a request's arrival before it parses it, so that its own work is in no figure."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        arrived, sent = time.perf_counter(), json.loads(body)
        prompt = [sent.get(key) for key in ("systemInstruction", "tools", "contents")]
        requests.append((arrived, len(json.dumps(prompt, separators=(",", ":")))))
        call = {"name": sent["tools"][0]["functionDeclarations"][0]["name"], "args": {}}
        part = {"functionCall": call} if len(sent["contents"]) == 1 else {"text": "ok"}
        candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
        reply = {"candidates": [candidate], "usageMetadata": {"promptTokenCount": 1}}
        self.send_response(200)
        self.send_header("Content-Length", str(len(data := json.dumps(reply).encode())))
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@long_running
async def work() -> dict:
    """Do the work."""
    await asyncio.sleep(0.15)
    ends.append(time.perf_counter())
    return {"rows": 10}


async def our_agent():
    """The twin of `peer_agent.py`: a conversation for each line of input."""
    agent = JobAgent(name="agent", model="gemini-3.8-flash", tools=[LongRunningFunctionTool(work)])
    runner, stored = InMemoryRunner(agent), []

    def note(change):
        if change.after.final and not change.before.final:
            stored.append(time.perf_counter())

    telemetry.subscribers.append(note)
    while await asyncio.to_thread(sys.stdin.readline):
        await drain(runner, (await new_session(runner)).id, message("go"))
        print(ends.pop(), stored.pop(), flush=True)


async def stock_agent():
    """Baseline (c), in the same way."""
    tools = [LongRunningFunctionTool(latency.ticket)]
    runner = InMemoryRunner(Agent(name="agent", model="gemini-3.8-flash", tools=tools))
    while await asyncio.to_thread(sys.stdin.readline):
        await latency.bare(runner, await new_session(runner))
        print(latency.stamps["end"], flush=True)


def python_with(name, packages):
    """The interpreter of a peer's own environment."""
    python = Path(sys.prefix, name, "bin", "python")
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", python]
    subprocess.run([*install, *packages], check=True, stdout=sys.stderr)
    return python


@contextmanager
def side_by_side(*commands):
    """Start each agent's process, with one mock of Gemini for them all."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Gemini) as server, ExitStack() as stack:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        os.environ.update(GOOGLE_GEMINI_BASE_URL=url, GOOGLE_API_KEY="not-a-real-key")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        agents = [stack.enter_context(subprocess.Popen(each, **pipes)) for each in commands]
        yield agents
        for agent in agents:
            agent.communicate()
        server.shutdown()


def converse(process):
    requests.clear()
    print(file=process.stdin, flush=True)
    stamps = [float(each) for each in process.stdout.readline().split()]
    size, ended = sum(size for _, size in requests), stamps[0]
    return len(requests), size, requests[-1][0] - ended, stamps[-1] - ended


def run():
    peer = [python_with("peer", PEER), Path(__file__).with_name("peer_agent.py")]
    with side_by_side(command("peer.our_agent"), peer, command("peer.stock_agent")) as agents:
        samples = [list(map(converse, agents)) for _ in range(SAMPLES + 2)][2:]
    (calls, size, *_), (peers_calls, peers_size, *_), _ = samples[-1]
    late, peers_late, floor = ([sample[side][2] for sample in samples] for side in range(3))
    ratio = median_ms(late) / median_ms(peers_late)
    return [
        row(
            "One job beside pydantic-ai-harness: model calls and prompt characters",
            f"{calls} and {size:,}; the peer {peers_calls} and {peers_size:,}",
            "no more",
            calls <= peers_calls and size <= peers_size,
        ),
        row(
            "One job beside pydantic-ai-harness: job's end to model request",
            f"{spread(late)}; the peer {spread(peers_late)}: {ratio:.2f}x; (c) {spread(floor)}. "
            f"Storing our result takes {median_ms([each[0][3] for each in samples]):.1f} ms.",
            "2x",
            ratio <= 2,
        ),
    ]
