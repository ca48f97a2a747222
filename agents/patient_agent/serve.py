"""Serves the colleague over A2A, at COLLEAGUE_URL: `python -m patient_agent.serve`."""

import os
from urllib.parse import urlsplit

import uvicorn
from google.adk.a2a.utils.agent_to_a2a import to_a2a

from adk_longrun.a2a import CancellingExecutor

from .colleague import colleague

if __name__ == "__main__":
    url = urlsplit(os.environ.get("COLLEAGUE_URL", "").strip() or "http://127.0.0.1:8001")
    host, port = url.hostname or "127.0.0.1", url.port or 80
    app = to_a2a(colleague, host=host, port=port, agent_executor_factory=CancellingExecutor)
    uvicorn.run(app, host=host, port=port)
