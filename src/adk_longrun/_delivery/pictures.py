"""The pictures in a result, in a form that every provider takes."""

import asyncio
import io
import json
from typing import Any, cast

from google.genai import types

from .. import _runtime
from .._model.record import File, Record

# Each stays in the session, and in every later request.
_MAX_COUNT = 4
_MAX_PIXELS = 1568
_MAX_BYTES = 500_000
_FORMATS = ["PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF"]


def named_in(response: dict[str, Any], record: Record) -> list[File]:
    """Those that the result refers to. A callback that takes a reference out withholds it."""
    files = {n: f for n, f in record.files.items() if (f.mime_type or "").startswith("image/")}
    text = json.dumps(response.get("result"), ensure_ascii=False) if files else ""
    return [
        file
        for name, file in files.items()
        if f'"artifact": {json.dumps(name, ensure_ascii=False)}' in text and not file.is_large
    ][:_MAX_COUNT]


async def parts_of(record: Record, files: list[File]) -> list[types.Part]:
    engine, parts = await _runtime.get(), list[types.Part]()
    for file in files:
        data = await engine.store.file(record.id, file)
        if data and (part := await asyncio.to_thread(_for_a_model, data)):
            parts.append(part)
    return parts


def _for_a_model(data: bytes) -> types.Part | None:
    """None if it cannot be read. A provider would refuse it, and every request after it."""
    from PIL import Image, ImageOps

    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            is_small = max(image.size) <= _MAX_PIXELS and len(data) <= _MAX_BYTES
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
        flat.convert("RGB").save(smaller := io.BytesIO(), "JPEG", quality=85)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None
    return types.Part.from_bytes(data=smaller.getvalue(), mime_type="image/jpeg")
