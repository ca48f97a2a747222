"""A scripted Gemini Live on loopback, which the real client connects to."""

import asyncio
import inspect
import re
import uuid
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from google.adk.models import Gemini, LlmRequest
from google.genai import types
from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed

from ..offline import Reply
from ._tls import contexts

Turn = Reply | Sequence[str | types.Part | asyncio.Event]
Step = Turn | Callable[[LlmRequest], Turn | Awaitable[Turn]]
_AUDIO = "audio/pcm;rate=16000"


class MockLive:
    """Answers each turn of a call with the next step. Enter it, and give an agent its `model`.

    Steps are as for `MockGemini`, and text is spoken. In a list, an `asyncio.Event` holds the
    turn open until it is set. Any input interrupts an open turn, as it does Gemini's. Like the
    least able live models, it takes one response for a call, with no scheduling. Leaving the
    `async with` block calls `verify`.

    With `seconds_per_word`, speech takes time to play. The audio is sent at once, and the turn
    stays open until it would have been played, as Gemini's does.
    """

    model: Gemini

    def __init__(
        self,
        *steps: Step,
        then: Step | None = None,
        name: str = "gemini-3.8-live",
        seconds_per_word: float = 0,
    ) -> None:
        #: For each turn so far, all that the model knew when it began.
        self.requests: list[LlmRequest] = []
        #: The setup message of each connection.
        self.setups: list[types.LiveClientSetup] = []
        self._steps = list(steps)
        self._then = then
        self._name = name
        self._seconds_per_word = seconds_per_word
        self._problems: list[str] = []
        self._resumable: dict[str, list[types.Content]] = {}

    @staticmethod
    def speech(words: str) -> types.Blob:
        """Audio for `LiveRequestQueue.send_realtime`, in which the mock hears these words."""
        return types.Blob(data=words.encode(), mime_type=_AUDIO)

    async def go_away(self) -> None:
        """Tell the client that its newest connection is about to end."""
        await _send(self._socket, go_away={"time_left": "1s"})

    def drop(self) -> None:
        """Cut the newest connection without warning."""
        self._socket.transport.abort()

    def verify(self) -> None:
        """Fail if a message was refused, the script ran out, or steps are left."""
        unused = [f"{len(self._steps)} steps were not used: {self._steps!r}"] if self._steps else []
        problems = self._problems + unused
        if problems:
            raise AssertionError(f"MockLive: {problems[0]}")

    async def __aenter__(self) -> "MockLive":
        for_server, for_client = contexts()
        self._server = await serve(self._serve, "127.0.0.1", 0, ssl=for_server)
        url = f"https://127.0.0.1:{next(iter(self._server.sockets)).getsockname()[1]}"
        options = types.HttpOptions(base_url=url, async_client_args={"ssl": for_client})
        client = {"api_key": "mock", "enterprise": False, "http_options": options}
        self.model = Gemini(model=self._name, base_url=url, client_kwargs=client)
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._server.close()
        await self._server.wait_closed()
        if kind is None or self._problems:
            self.verify()

    async def _serve(self, socket: ServerConnection) -> None:
        self._socket = socket
        with suppress(ConnectionClosed):
            setup = _parse(await socket.recv()).setup or types.LiveClientSetup()
            self.setups.append(setup)
            connection = _Connection(
                socket, setup, self._answer, self._resumable, self._problems, self._seconds_per_word
            )
            await connection.run()

    async def _answer(self, request: LlmRequest) -> Turn:
        self.requests.append(request)
        step: Any = self._steps.pop(0) if self._steps else self._then
        if step is None:
            last = request.contents[-1].model_dump(exclude_none=True)
            raise AssertionError(f"the script ran out at turn {len(self.requests)}: {last}")
        turn = step(request) if callable(step) else step
        return await turn if inspect.isawaitable(turn) else turn  # type: ignore[no-any-return]


class _Connection:
    def __init__(
        self,
        socket: ServerConnection,
        setup: types.LiveClientSetup,
        answer: Callable[[LlmRequest], Awaitable[Turn]],
        resumable: dict[str, list[types.Content]],
        problems: list[str],
        seconds_per_word: float,
    ) -> None:
        self._seconds_per_word = seconds_per_word
        #: When the audio that has been sent will have been played, by the loop's clock.
        self._played_at = 0.0
        self._socket = socket
        self._setup = setup
        self._answer = answer
        self._resumable = resumable
        self._problems = problems
        handle = setup.session_resumption and setup.session_resumption.handle
        self._contents = list(resumable.get(handle or "", ()))
        #: Before Gemini 3, a tool call ends a turn, and a history may begin one.
        self._is_old = not re.search(r"gemini-[3-9]", setup.model or "")
        self._awaits_history = bool(setup.history_config and not handle)
        self._instruction = setup.system_instruction
        self._awaited: set[str | None] = set()
        self._turn: asyncio.Task[None] | None = None

    async def run(self) -> None:
        await _send(self._socket, setup_complete={})
        await self._offer_handle()
        try:
            async for raw in self._socket:
                await self._take(_parse(raw))
        finally:
            if self._turn:
                self._turn.cancel()

    async def _take(self, message: types.LiveClientMessage) -> None:
        update = message.context_update
        if update:
            self._instruction = update.system_instruction or self._instruction
        elif sent := message.client_content:
            is_history, self._awaits_history = self._awaits_history, False
            is_turn = bool(sent.turn_complete) and (self._is_old or not is_history)
            await self._hear(sent.turns or [], is_turn)
        elif (given := message.realtime_input) and given.text:
            await self._hear([types.UserContent(given.text)], True)
        elif given and (blobs := [given.audio] if given.audio else given.media_chunks):
            words = b"".join(each.data or b"" for each in blobs).decode(errors="replace")
            await self._interrupt()
            await self._say(input_transcription={"text": words, "finished": True})
            await self._hear([types.UserContent(words)], True)
        elif given and given.activity_start:
            await self._interrupt()
        for each in (message.tool_response and message.tool_response.function_responses) or ():
            if each.id not in self._awaited or each.scheduling or each.will_continue:
                return await self._refuse(f"no call awaits this response: {each!r}")
            self._awaited.remove(each.id)
            part = types.Part(function_response=each)
            last = self._contents[-1]
            earlier = (self._contents.pop().parts or []) if last.role == "user" else []
            await self._hear([types.UserContent([*earlier, part])], not self._awaited)
        return None

    async def _hear(self, contents: list[types.Content], is_turn: bool) -> None:
        await self._interrupt()
        self._contents += contents
        if is_turn:
            self._turn = asyncio.create_task(self._reply())

    async def _interrupt(self) -> None:
        if self._turn and self._turn.cancel():
            self._turn = None
            await self._say(interrupted=True)
            await self._say(turn_complete=True)

    async def _reply(self) -> None:
        try:
            config = types.GenerateContentConfig(system_instruction=self._instruction)
            turn = await self._answer(LlmRequest(contents=list(self._contents), config=config))
            await self._play([turn] if isinstance(turn, str | types.Part) else turn)
        except ConnectionClosed:
            pass
        except Exception as error:
            await self._refuse(str(error) or repr(error))

    async def _play(self, turn: Sequence[str | types.Part | asyncio.Event]) -> None:
        calls = []
        self._played_at = 0
        for piece in turn:
            if isinstance(piece, asyncio.Event):
                await piece.wait()
            elif isinstance(piece, types.Part) and piece.function_call:
                made = piece.function_call
                calls.append(made.model_copy(update={"id": made.id or uuid.uuid4().hex}))
            elif words := piece if isinstance(piece, str) else piece.text:
                await self._speak(words)
        left = self._played_at - asyncio.get_running_loop().time()
        if left > 0 and not calls:
            await self._say(generation_complete=True)
            await asyncio.sleep(left)
        self._turn = None
        if calls:
            self._awaited.update(each.id for each in calls)
            self._contents.append(types.ModelContent([types.Part(function_call=c) for c in calls]))
            await _send(self._socket, tool_call={"function_calls": calls})
        if not calls:
            await _send(self._socket, usage_metadata={"total_token_count": len(self._contents)})
        if self._is_old or not calls:
            await self._say(turn_complete=True)
        if not calls:
            await self._offer_handle()

    async def _speak(self, words: str) -> None:
        text = types.ModelContent(words)
        self._contents.append(text)
        config = self._setup.generation_config
        if config and config.response_modalities == [types.Modality.TEXT]:
            return await self._say(model_turn=text)
        begins_at = max(self._played_at, asyncio.get_running_loop().time())
        self._played_at = begins_at + len(words.split()) * self._seconds_per_word
        audio = types.Part(inline_data=MockLive.speech(words))
        await self._say(model_turn=types.ModelContent([audio]))
        if self._setup.output_audio_transcription:
            await self._say(output_transcription={"text": words})
        return None

    async def _say(self, **content: Any) -> None:
        await _send(self._socket, server_content=content)

    async def _offer_handle(self) -> None:
        if self._setup.session_resumption:
            handle = uuid.uuid4().hex
            self._resumable[handle] = list(self._contents)
            update = {"new_handle": handle, "resumable": True}
            await _send(self._socket, session_resumption_update=update)

    async def _refuse(self, problem: str) -> None:
        self._problems.append(problem)
        await self._socket.close(1007, "MockLive has refused a message.")


def _parse(raw: str | bytes) -> types.LiveClientMessage:
    return types.LiveClientMessage.model_validate_json(raw)


async def _send(socket: ServerConnection, **fields: Any) -> None:
    message = types.LiveServerMessage(**fields)
    await socket.send(message.model_dump_json(by_alias=True, exclude_none=True))
