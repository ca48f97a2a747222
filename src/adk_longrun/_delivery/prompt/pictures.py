"""Shrinks a result's pictures, and limits their number, to what providers and services accept."""

import asyncio
import io
import json
from typing import Any, cast

from google.genai import types

from ... import _engine
from ..._core.marks import Line
from ..._core.record import File, Record
from ..reading import mark_of, pictures_in
from ..transcript import Transcript

_MAX_OF_A_JOB = 4
_MAX_PIXELS = 1568
_MAX_BYTES = 500_000
# Firestore takes 1 MiB for an event, in which base64 adds a third.
_EVENT_BYTES = 600_000
# Claude takes 100 pictures in a request and Gemini 20 MB, and the user's own need room too.
_REQUEST_COUNT = 20
_REQUEST_BYTES = 6_000_000
_LEFT_OUT = "(An older picture is left out here. The update names its artifact.)"
_FORMATS = ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"]


def named_in(response: dict[str, Any], record: Record) -> list[File]:
    """The pictures that the result refers to.

    A callback withholds one by removing its reference.
    """
    files = {
        n: f for n, f in record.outcome.files.items() if (f.mime_type or "").startswith("image/")
    }
    text = json.dumps(response.get("result"), ensure_ascii=False) if files else ""
    return [
        file
        for name, file in files.items()
        if f'"artifact": {json.dumps(name, ensure_ascii=False)}' in text and not file.is_large
    ][:_MAX_OF_A_JOB]


async def parts_of(files: list[tuple[Record, File]]) -> list[types.Part]:
    """The pictures as parts of one event, each shrunk to its share of the event's size limit."""
    parts = []
    files = files[-_REQUEST_COUNT:]
    room = _EVENT_BYTES
    for index, (record, file) in enumerate(files):
        engine = await _engine.get()
        data = await engine.store.file(record.id, file)
        share = min(_MAX_BYTES, room // (len(files) - index))
        part = await asyncio.to_thread(_for_a_model, data, share) if data else None
        if part:
            parts.append(part)
            room -= len(_data(part))
    return parts


def keep_within_budget(contents: list[types.Content], transcript: Transcript) -> None:
    """Each time that a request is full, the older half of the jobs' pictures is left out.

    Every later request leaves out the same ones, so the provider's cache is seldom lost.
    """
    lines = (event for event in transcript.events if isinstance(mark_of(event), Line))
    ours = {_data(part) for line in lines for part in pictures_in(line)}
    if not ours:
        return
    shown: list[tuple[int, list[int]]] = []
    changed_at = 0
    for index, content in enumerate(contents):
        sizes = [len(_data(part)) for part in content.parts or () if _data(part) in ours]
        if not sizes:
            continue
        shown.append((index, sizes))
        if _share_of_request(shown) <= 1:
            continue
        changed_at = index
        while len(shown) > 1 and _share_of_request(shown) > 0.5:
            oldest = contents[shown.pop(0)[0]]
            kept = [part for part in oldest.parts or () if _data(part) not in ours]
            oldest.parts = [*kept, types.Part(text=_LEFT_OUT)]

    # Claude's signature on a thought covers all that came before it, which has now changed. It does
    # not need the thoughts of earlier turns, so drop them.
    for content in contents[:changed_at]:
        content.parts = [part for part in content.parts or () if not part.thought]
    contents[:] = [content for content in contents if content.parts]


def _share_of_request(shown: list[tuple[int, list[int]]]) -> float:
    """How full these pictures make a request, by count or by size. 1 is full."""
    sizes = [size for _, each in shown for size in each]
    return max(len(sizes) / _REQUEST_COUNT, sum(sizes) / _REQUEST_BYTES)


def _data(part: types.Part) -> bytes:
    return (part.inline_data.data or b"") if part.inline_data else b""


def _for_a_model(data: bytes, max_bytes: int) -> types.Part | None:
    """The picture as a PNG or JPEG of at most `max_bytes`.

    None if it cannot be read, since a provider would refuse that request and every later one.
    """
    from PIL import Image, ImageOps

    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            is_small = max(image.size) <= _MAX_PIXELS and len(data) <= max_bytes
            if is_small and image.format in ("PNG", "JPEG"):
                image.load()
                return types.Part.from_bytes(data=data, mime_type=Image.MIME[image.format])
            upright = ImageOps.exif_transpose(image)
        if upright.mode[0] in "IF":  # It has more than 8 bits, which `convert` would clip to white.
            deep = upright.convert("F")
            scale = 255 / max(cast(float, deep.getextrema()[1]), 1e-9)
            upright = deep.point(lambda value: value * scale)
        upright.thumbnail((_MAX_PIXELS, _MAX_PIXELS))
        flat = Image.new("RGBA", upright.size, "white")
        flat.alpha_composite(upright.convert("RGBA"))
        while True:
            smaller = io.BytesIO()
            flat.convert("RGB").save(smaller, "JPEG", quality=85)
            if smaller.tell() <= max_bytes:
                break
            side = max(flat.size) * 3 // 4
            flat.thumbnail((side, side))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None
    return types.Part.from_bytes(data=smaller.getvalue(), mime_type="image/jpeg")
