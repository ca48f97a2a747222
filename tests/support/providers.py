"""Loopback servers that speak providers' HTTP APIs, and refuse what those are said to refuse."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Refused(Exception):
    def __init__(self, message, status=400, headers=None):
        super().__init__(message)
        self.status, self.headers = status, headers or {}


class Provider:
    """A step of `script` is text, a (tool, args) pair, or a `Refused` to raise."""

    def __init__(self, *script):
        self.script, self.bodies, self.refusals = list(script), [], []

    def __enter__(self):
        provider = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                status, headers = 200, {}
                try:
                    answer = provider.answer(self.path, body)
                except Refused as refusal:
                    provider.refusals.append(str(refusal))
                    status, headers = refusal.status, refusal.headers
                    answer = {"error": {"code": status, "type": "error", "message": str(refusal)}}
                streams = isinstance(answer, list)
                text = "".join(map(provider.frame, answer)) if streams else json.dumps(answer)
                self.send_response(status)
                kind = "text/event-stream" if streams else "application/json"
                for name, value in {"Content-Type": kind, **headers}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(text.encode())

            def log_message(self, *args):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()

    def frame(self, event):
        return f"data: {json.dumps(event)}\n\n"

    def next_step(self, body):
        self.bodies.append(body)
        if isinstance(step := self.script.pop(0), Refused):
            raise step
        return step


class Gemini(Provider):
    """generateContent, streamed or not, with explicit caches."""

    def __init__(self, *script):
        super().__init__(*script)
        self.caches = []

    def answer(self, path, body):
        if "cachedContents" in path:
            self.caches.append(body["contents"])
            name = f"cachedContents/{len(self.caches) - 1}"
            return {"name": name, "expireTime": "2999-01-01T00:00:00Z"}
        if cache := body.get("cachedContent"):
            body["contents"] = self.caches[int(cache.rpartition("/")[2])] + body["contents"]
        step = self.next_step(body)
        part = {"text": step}
        if isinstance(step, tuple):
            part = {"functionCall": {"name": step[0], "args": step[1]}, "thoughtSignature": "c2ln"}
        content = {"role": "model", "parts": [part]} if step else {"role": "model"}
        response = {
            "candidates": [{"content": content, "finishReason": "STOP"}],
            "usageMetadata": {"promptTokenCount": 50_000},
        }
        return [response] if "stream" in path else response


class Interactions(Provider):
    """Gemini's Interactions API, which keeps the history and takes one result for each call."""

    def __init__(self, *script):
        super().__init__(*script)
        self._awaited = {None: []}

    def answer(self, path, body):
        results = [step["call_id"] for step in body["input"] if step["type"] == "function_result"]
        if results != (awaited := self._awaited[body.get("previous_interaction_id")]):
            raise Refused(f"The calls {awaited} got the results {results}.")
        step, id = self.next_step(body), f"i{len(self.bodies)}"
        made = {"type": "model_output", "content": [{"type": "text", "text": step}]}
        if calls := isinstance(step, tuple):
            made = {"type": "function_call", "id": f"c{id}", "name": step[0], "arguments": step[1]}
        self._awaited[id] = [made["id"]] if calls else []
        done = {"id": id, "status": "requires_action" if calls else "completed"}
        if not body.get("stream"):
            return done | {"steps": [made]}
        delta = {"type": "text", "text": step}
        if calls:
            delta = {"type": "arguments_delta", "arguments": json.dumps(step[1])}
        start = made | ({"arguments": {}} if calls else {"content": []})
        return [
            {
                "event_type": "interaction.created",
                "interaction": {"id": id, "status": "in_progress"},
            },
            {"event_type": "step.start", "index": 0, "step": start},
            {"event_type": "step.delta", "index": 0, "delta": delta},
            {"event_type": "step.stop", "index": 0},
            {"event_type": "interaction.completed", "interaction": done},
        ]


class Anthropic(Provider):
    """Signs each thinking block over all that came before it, and refuses a changed history."""

    def frame(self, event):
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"

    def answer(self, path, body):
        history, awaited = [body.get("system"), body.get("tools")], []
        for message in body["messages"]:
            for block in message["content"]:
                if block["type"] == "thinking" and block["signature"] != _signature(history):
                    raise Refused("The history before a thinking block has changed.")
                if block["type"] == "tool_use":
                    awaited.append(block["id"])
                elif block["type"] == "tool_result" and block["tool_use_id"] in awaited:
                    awaited.remove(block["tool_use_id"])
                elif message["role"] == "user" and (awaited or block["type"] == "tool_result"):
                    raise Refused("Each tool_use needs one tool_result, straight after it.")
                history.append([message["role"], block])
        step = self.next_step(body)
        thought = {"type": "thinking", "thinking": "Hm.", "signature": _signature(history)}
        block, reason = {"type": "text", "text": step}, "end_turn"
        if isinstance(step, tuple):
            id, reason = f"toolu_{len(self.bodies)}", "tool_use"
            block = {"type": "tool_use", "id": id, "name": step[0], "input": step[1]}
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": "m", "type": "message", "role": "assistant", "model": body["model"]}
        if not body.get("stream"):
            return message | {"content": [thought, block], "stop_reason": reason, "usage": usage}
        deltas = [{"type": "signature_delta", "signature": thought["signature"]}]
        starts = [thought | {"signature": ""}]
        if isinstance(step, tuple):
            starts.append(block | {"input": {}})
            deltas.append({"type": "input_json_delta", "partial_json": json.dumps(step[1])})
        else:
            starts.append(block | {"text": ""})
            deltas.append({"type": "text_delta", "text": step})
        events = [{"type": "message_start", "message": message | {"content": [], "usage": usage}}]
        for index, (start, delta) in enumerate(zip(starts, deltas, strict=True)):
            events += [
                {"type": "content_block_start", "index": index, "content_block": start},
                {"type": "content_block_delta", "index": index, "delta": delta},
                {"type": "content_block_stop", "index": index},
            ]
        end = {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}
        return [*events, end, {"type": "message_stop"}]


def _signature(history):
    return hashlib.sha256(json.dumps(history, sort_keys=True).encode()).hexdigest()
