"""Loopback servers that speak providers' HTTP APIs, and refuse what those are said to refuse."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from anthropic import AsyncAnthropic
from google.adk import models
from google.adk.models.anthropic_llm import AnthropicLlm


class Refused(Exception):
    def __init__(self, message, status=400, headers=None):
        super().__init__(message)
        self.status, self.headers = status, headers or {}


class Provider:
    """A step of `script` is text, a (tool, args) pair or a list of them, or a `Refused`."""

    max_bytes = 20_000_000

    def __init__(self, *script):
        self.script, self.bodies, self.refusals = list(script), [], []

    def __enter__(self):
        provider = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                size = int(self.headers["Content-Length"])
                body = json.loads(self.rfile.read(size))
                status, headers = 200, {}
                try:
                    if size > provider.max_bytes:
                        raise Refused("The request is too large.", 413)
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
        self._check(body["contents"])
        step = self.next_step(body)
        parts = [{"functionCall": {"name": name, "args": args}} for name, args in _calls(step)]
        if parts:
            parts[0]["thoughtSignature"] = "c2ln"
        content = {"role": "model", "parts": parts or [{"text": step}]}
        if not step:
            del content["parts"]
        response = {
            "candidates": [{"content": content, "finishReason": "STOP"}],
            "usageMetadata": {"promptTokenCount": 50_000},
        }
        return [response] if "stream" in path else response

    def _check(self, contents):
        awaited, role = [], None
        for content in contents:
            parts = content.get("parts")
            if not parts or any(part in ({}, {"text": ""}) for part in parts):
                raise Refused("A content is empty.")
            calls = [part for part in parts if "functionCall" in part]
            answers = [part["functionResponse"] for part in parts if "functionResponse" in part]
            if [each["name"] for each in answers] != awaited:
                raise Refused("Each call needs one response, in the next content.")
            if calls and role != "user":
                raise Refused("A call must follow a user's turn or a response.")
            if calls and "thoughtSignature" not in calls[0]:
                raise Refused("A call has lost its thought signature.")
            awaited, role = [each["functionCall"]["name"] for each in calls], content["role"]
        if role != "user":
            raise Refused("A request must end with the user's turn.")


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

    max_bytes = 32_000_000
    #: ADK's own summaries and filters change the history, so a test of those turns this off.
    signs_history = True

    def frame(self, event):
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"

    def answer(self, path, body):
        history = self._check(body)
        step = self.next_step(body)
        thought = {"type": "thinking", "thinking": "Hm.", "signature": self._signature(history)}
        uses = [
            {"type": "tool_use", "id": f"toolu_{len(self.bodies)}_{n}", "name": name, "input": args}
            for n, (name, args) in enumerate(_calls(step))
        ]
        blocks = uses or [{"type": "text", "text": step}]
        reason = "tool_use" if uses else "end_turn"
        usage = {"input_tokens": 1, "output_tokens": 1}
        message = {"id": "m", "type": "message", "role": "assistant", "model": body["model"]}
        if not body.get("stream"):
            return message | {"content": [thought, *blocks], "stop_reason": reason, "usage": usage}
        deltas = [{"type": "signature_delta", "signature": thought["signature"]}]
        starts = [thought | {"signature": ""}]
        for use in uses:
            starts.append(use | {"input": {}})
            deltas.append({"type": "input_json_delta", "partial_json": json.dumps(use["input"])})
        if not uses:
            starts.append({"type": "text", "text": ""})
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

    def _check(self, body):
        """Gives all that the next thinking block is signed over."""
        history, awaited, pictures = [body.get("system"), body.get("tools")], [], 0
        for message in body["messages"]:
            if not message["content"]:
                raise Refused("A message is empty.")
            for block in message["content"]:
                if block["type"] == "thinking" and block["signature"] != self._signature(history):
                    raise Refused("The history before a thinking block has changed.")
                if block["type"] == "text" and not block["text"].strip():
                    raise Refused("A text block is empty.")
                if block["type"] == "tool_use":
                    awaited.append(block["id"])
                elif block["type"] == "tool_result" and block["tool_use_id"] in awaited:
                    awaited.remove(block["tool_use_id"])
                elif message["role"] == "user" and (awaited or block["type"] == "tool_result"):
                    raise Refused("Each tool_use needs one tool_result, straight after it.")
                pictures += block["type"] == "image"
                if block["type"] != "thinking":  # The oldest of those may be left out.
                    history.append([message["role"], block])
        if awaited or body["messages"][-1]["role"] != "user":
            raise Refused("A request must end with the user's turn.")
        if pictures > 100:
            raise Refused("A request takes 100 pictures at most.")
        return history

    def _signature(self, history):
        signed = history if self.signs_history else []
        return hashlib.sha256(json.dumps(signed, sort_keys=True).encode()).hexdigest()


class Alternating(Provider):
    """OpenAI's chat API, in front of a template like Mistral's."""

    def answer(self, path, body):
        self._check([each for each in body["messages"] if each["role"] != "system"])
        step = self.next_step(body)
        calls = [
            {
                "index": n,
                "id": f"call_{len(self.bodies)}_{n}",
                "type": "function",
                "function": {"name": name, "arguments": json.dumps(args)},
            }
            for n, (name, args) in enumerate(_calls(step))
        ]
        message = {"role": "assistant", **({"tool_calls": calls} if calls else {"content": step})}
        end = {"index": 0, "finish_reason": "tool_calls" if calls else "stop"}
        reply = {"id": "c", "created": 1, "model": body["model"]}
        if not body.get("stream"):
            return reply | {"object": "chat.completion", "choices": [end | {"message": message}]}
        choices = [{"index": 0, "delta": message}, end | {"delta": {}}]
        return [reply | {"object": "chat.completion.chunk", "choices": [each]} for each in choices]

    def _check(self, messages):
        awaited, speaker, last = [], "assistant", None
        for message in messages:
            role = message["role"]
            if role == "tool" and message["tool_call_id"] in awaited:
                awaited.remove(message["tool_call_id"])
            elif role == "tool" or awaited:
                raise Refused("Each call needs one response, straight after it.")
            elif message.get("tool_calls"):
                awaited = [call["id"] for call in message["tool_calls"]]
            elif role == speaker or (last, role) == ("tool", "user"):
                raise Refused(f"Roles must alternate: {[each['role'] for each in messages]}")
            else:
                speaker = role
            last = role
        if awaited or last == "assistant":
            raise Refused("A request must end with the user's turn.")


def _calls(step):
    if isinstance(step, str):
        return []
    return step if isinstance(step, list) else [step]


# The real clients


def gemini(url, **options):
    return models.Gemini(model="gemini-3.8-flash", base_url=url, **options)


def claude(url):
    client = AsyncAnthropic(base_url=url, api_key="not-a-real-key", max_retries=0)
    return AnthropicLlm(model="claude-test", client=client)


def claude_by_litellm(url):
    from google.adk.models.lite_llm import LiteLlm

    thinking = {"type": "enabled", "budget_tokens": 1024}
    model = "anthropic/claude-sonnet-4-5"
    return LiteLlm(model, api_base=url, api_key="not-a-real-key", thinking=thinking)


def open_model(url):
    from google.adk.models.lite_llm import LiteLlm

    return LiteLlm("openai/open-model", api_base=url, api_key="not-a-real-key")
