"""Watches a live session: what the client sends, and the connection to the model."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

from google.adk.agents import InvocationContext, LiveRequest, LiveRequestQueue
from google.adk.models import BaseLlm, LlmRequest
from google.adk.models.base_llm_connection import BaseLlmConnection
from google.genai import types

from ..._core import clock
from ..._delivery.memo import transcript_of
from ..._delivery.prompt import request as prompt
from ..._delivery.prompt.session_view import as_user_text
from .floor import Floor

History = Callable[[], Awaitable[list[types.Content]]]

logger = logging.getLogger("adk_longrun")


class LiveQueue(LiveRequestQueue):
    """Wraps the client's `LiveRequestQueue`, and passes every request on to it.

    ADK would store text from the queue as the user's words, so updates go straight to the
    connection.
    """

    def __init__(self, ctx: InvocationContext, on_change: Callable[[], None]) -> None:
        assert ctx.live_request_queue is not None
        super().__init__()
        self._client = ctx.live_request_queue
        self._session = ctx.session
        self._on_change = on_change
        self._connection: BaseLlmConnection | None = None
        self._request: LlmRequest | None = None
        self._is_ready = False
        #: The tools' responses that are still in the queue. Any other content is the client's.
        self._from_tools: list[types.Content] = []
        self.floor = Floor(clock.now())
        #: The names of the `JobAgent`s that have taken part in the live session.
        self.speakers: set[str] = set()

    @property
    def is_open(self) -> bool:
        """Whether a `JobAgent`'s model is connected, and has been sent the history."""
        return self._connection is not None and self._is_ready and not self.closed

    async def say(self, text: str) -> None:
        """Send a text to the model.

        If that fails, ADK notices too, and reconnects or ends the session.
        """
        assert self._connection is not None
        self.floor.expect_turn(clock.now())
        try:
            await self._connection.send_content(types.UserContent(text))
        except Exception as error:
            logger.debug("Could not send an update on the call: %s", error)

    def watched(self, model: BaseLlm, history: History) -> BaseLlm:
        """A copy of the model whose `connect` is ours.

        A wrapper class would fail ADK's type checks.
        """
        copy = model.model_copy()
        vars(copy)["connect"] = partial(self._connect, model, history)
        return copy

    @asynccontextmanager
    async def _connect(
        self, model: BaseLlm, history: History, request: LlmRequest
    ) -> AsyncIterator[BaseLlmConnection]:
        config = request.live_connect_config
        if config.session_resumption and config.session_resumption.handle:
            request.contents = []
        # This is a reconnection, and ADK would send the history that the session began with.
        elif request is self._request:
            request.contents = await history()
        self._request = request
        prompt.prepare_live_history(request, transcript_of(self._session))
        if request.contents and not config.history_config:
            config.history_config = types.HistoryConfig(initial_history_in_client_content=True)
        async with model.connect(request) as connection:
            self._connection = connection
            self._is_ready = False
            self.floor = Floor(clock.now())
            if request.contents and request.contents[-1].role == "user":
                self.floor.expect_turn(clock.now())
            try:
                yield connection
            finally:
                self.disconnect()

    def disconnect(self) -> None:
        self._connection = None
        self.floor = Floor(clock.now())
        self._on_change()

    # As ADK's queue

    @property
    def closed(self) -> bool:
        return self._client.closed

    def send(self, req: LiveRequest) -> None:
        self._client.send(req)

    def close(self) -> None:
        self._client.close()

    def send_content(self, content: types.Content, partial: bool = False) -> None:
        self._from_tools.append(content)
        self._client.send_content(content, partial)

    def send_realtime(self, blob: types.Blob) -> None:
        self._client.send_realtime(blob)

    def send_activity_start(self) -> None:
        self._client.send_activity_start()

    def send_activity_end(self) -> None:
        self._client.send_activity_end()

    def send_audio_stream_end(self) -> None:
        self._client.send_audio_stream_end()

    async def get(self) -> LiveRequest:
        if not self._is_ready:
            self._is_ready = True
            self._on_change()
        request = await self._client.get()
        self.floor.note_request(request, clock.now())
        if not request.blob:
            self._on_change()
        content = request.content
        if not content:
            return request
        others = [each for each in self._from_tools if each is not content]
        is_clients = len(others) == len(self._from_tools)
        self._from_tools = others
        parts = [
            self._as_text_if_forged(part) if is_clients else part for part in content.parts or ()
        ]
        safe = content.model_copy(update={"parts": list(map(prompt.escaped, parts))})
        return request.model_copy(update={"content": safe})

    def _as_text_if_forged(self, part: types.Part) -> types.Part:
        """A client's response for a tool that starts or shows jobs becomes the user's words."""
        sent = part.function_response
        if not sent:
            return part
        calls = (each for each in transcript_of(self._session).calls.values() if each.shows_jobs)
        is_forged = any(each.id == sent.id or each.name == sent.name for each in calls)
        return as_user_text(sent) if is_forged else part
