"""The part of Gemini's HTTP API that ADK uses, on loopback."""

import asyncio
import json
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from google.adk.models import LlmRequest
from google.genai import errors, types

Answer = Callable[[LlmRequest], Coroutine[Any, Any, types.Content]]


@contextmanager
def serve(answer: Answer) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self) -> None:
            sent = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, body = _respond(answer, sent)
            streams = status == 200 and "streamGenerateContent" in self.path
            data = (f"data: {body}\n\n" if streams else body).encode()
            self.send_response(status)
            self.send_header("Content-Type", "text/event-stream" if streams else "application/json")
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data)

        def log_message(self, format: str, *args: Any) -> None:
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.05], daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


def _respond(answer: Answer, sent: dict[str, Any]) -> tuple[int, str]:
    # Through JSON, so that signatures are decoded from base64.
    config = {key: sent[key] for key in ("systemInstruction", "tools") if key in sent}
    request = LlmRequest(
        contents=[types.Content.model_validate_json(json.dumps(each)) for each in sent["contents"]],
        config=types.GenerateContentConfig.model_validate_json(json.dumps(config)),
    )
    try:
        content = asyncio.run(answer(request))
    except errors.APIError as error:
        return error.code, json.dumps(error.details)
    except Exception as error:
        return 400, json.dumps({"error": {"code": 400, "message": str(error), "status": "ERROR"}})
    response = types.GenerateContentResponse(
        candidates=[types.Candidate(content=content, finish_reason=types.FinishReason.STOP)],
        usage_metadata=types.GenerateContentResponseUsageMetadata(prompt_token_count=0),
    )
    return 200, response.model_dump_json(by_alias=True, exclude_none=True)
