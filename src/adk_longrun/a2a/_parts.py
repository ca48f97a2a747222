"""What each kind of A2A part is to a job: its answer, a question, or the agent's own workings."""

import itertools
import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from a2a import types
from a2a.helpers import get_data_parts, get_text_parts, get_url_parts
from google.adk.a2a.converters.part_converter import convert_genai_part_to_a2a_part
from google.genai import types as genai
from google.protobuf.json_format import MessageToDict, ParseDict

from .._adk import CREDENTIAL


def of(answer: Any) -> list[types.Part]:
    """The parts that carry text, JSON, or the responses to an ADK agent's calls."""
    if isinstance(answer, genai.Content):
        return list(filter(None, map(convert_genai_part_to_a2a_part, answer.parts or ())))
    return [ParseDict({"text" if isinstance(answer, str) else "data": answer}, types.Part())]


def words(message: types.Message) -> str:
    """The text of a question or a status.

    Its data may be a form, and its link a place to sign in.
    """
    parts = _for_the_caller(message.parts)
    data = (json.dumps(each, ensure_ascii=False, sort_keys=True) for each in get_data_parts(parts))
    return "\n".join([*get_text_parts(parts), *data, *get_url_parts(parts)])


def open_calls(message: types.Message) -> list[dict[str, Any]]:
    """The calls that an ADK agent wants responses to."""
    lasting = [part for part in message.parts if _mark(part, "is_long_running") and _is_call(part)]
    calls = [each for each in get_data_parts(lasting) if isinstance(each, dict)]
    # The arguments of a request for a credential may hold a client's secret.
    return [
        {
            "id": call.get("id"),
            "name": call.get("name"),
            "args": None if call.get("name") == CREDENTIAL else call.get("args"),
        }
        for call in calls
    ]


def result(
    artifacts: Sequence[types.Artifact], message: types.Message, hide: Callable[[Any], Any]
) -> Any:
    """Text if there is only text. Otherwise a list of the texts, data, links and files."""
    texts: list[str] = []
    others: list[types.Part] = []
    files: list[genai.Part] = []
    for artifact in artifacts:
        parts = _for_the_answer(artifact.parts)
        # The text parts that follow each other in one artifact are the chunks of one text.
        for is_text, run in itertools.groupby(parts, lambda part: part.HasField("text")):
            if is_text:
                texts.append("".join(part.text for part in run))
        others += parts
        files += _files(parts, artifact.name, hide)
    last = _for_the_answer(message.parts)
    # Beside text or data, the words of the last message are a status, such as "Done."
    if not (any(texts) or get_data_parts(others)):
        texts = get_text_parts(last)
    others += [part for part in last if part not in others]
    files += [file for file in _files(last, "", hide) if file not in files]
    rest = [*get_data_parts(others), *get_url_parts(others)]
    return [*hide([*texts, *rest]), *files] if rest or files else hide("\n".join(texts))


def _files(parts: Iterable[types.Part], name: str, hide: Callable[[str], str]) -> list[genai.Part]:
    """ADK's converter would leave out the name of the artifact, which may be the only one."""
    return [
        genai.Part(
            inline_data=genai.Blob(
                data=part.raw,
                mime_type=part.media_type or "application/octet-stream",
                display_name=hide(part.filename or name) or None,
            )
        )
        for part in parts
        if part.HasField("raw")
    ]


def _for_the_answer(parts: Sequence[types.Part]) -> list[types.Part]:
    """The parts of an answer.

    What an ADK agent says beside a call, such as "Paying now", is left out.
    """
    has_call = any(map(_is_call, parts))
    return [part for part in _for_the_caller(parts) if not (has_call and part.HasField("text"))]


def _for_the_caller(parts: Iterable[types.Part]) -> list[types.Part]:
    """Leaves out what ADK marks as a thought, a call, a response, code or the output of code."""
    return [part for part in parts if not (_mark(part, "thought") or _mark(part, "type"))]


def _is_call(part: types.Part) -> bool:
    return bool(_mark(part, "type") == "function_call")


def _mark(part: types.Part, key: str) -> Any:
    return MessageToDict(part.metadata).get(f"adk_{key}")
