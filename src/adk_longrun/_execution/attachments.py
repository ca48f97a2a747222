"""`Job.attach`: copies a file at the call, to a private folder from which the attempt stores it."""

import mimetypes
import secrets
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import pydantic

from .._core import files
from .._core.errors import JobError
from .._core.record import File
from .._core.values import to_bytes
from .run_state import RunState, in_branch

_EMPTY = "It was empty when the job attached it, and that is when a file is copied."
# A file system's clock can lag a little behind the process's: by up to 16 ms on Windows.
_CLOCK_SLACK_SECONDS = 0.02


class Attachments:
    """The files of one run. With no `folder`, as for a bare `Job`, it only checks them."""

    def __init__(self, run_state: RunState, folder: Path | None) -> None:
        self._run_state = run_state
        self._folder = folder
        self._began_at = time.time() - _CLOCK_SLACK_SECONDS
        #: The files that earlier runs stored.
        self._earlier = {file.id for file in run_state.files.values()}
        #: The path behind each name that this run has attached.
        self._paths: dict[str, str | None] = {}
        self._lock = threading.Lock()

    def attach(
        self, path: Path | None, data: bytes | None, name: str | None, mime_type: str | None
    ) -> None:
        run_state = self._run_state
        source = None if path is None else str(path)
        branch = in_branch.get()
        if branch and branch.replaying:
            return
        with self._lock:
            if path and name is None:
                name = files.free_name(path.name, lambda each: self._is_taken(each, source))
            name = files.safe_name(name or "")
            self._paths[name] = source
            before = run_state.files.get(name)
            if before and self._is_repeat(before, path):
                return
            file = File(
                id=secrets.token_hex(16),
                path=source,
                mime_type=mime_type,
                step=run_state.inside,
                position=run_state.position,
            )
            is_one_too_many = name not in list(run_state.files)[: files.MAX_COUNT] and (
                len(run_state.files) >= files.MAX_COUNT
            )
            run_state.attach(name, self._copy(file, path, data, is_one_too_many))
            if before and self._folder:
                with suppress(OSError):  # It has been stored already.
                    (self._folder / before.id).unlink()

    def _is_taken(self, name: str, source: str | None) -> bool:
        """Whether another file has this name.

        A rerun's copy in another temporary folder is the same file.
        """
        file = self._run_state.files.get(name)
        if file is None:
            return False
        if name in self._paths:
            return self._paths[name] != source
        return file.path != source and file.step != self._run_state.inside

    def _is_repeat(self, before: File, path: Path | None) -> bool:
        """Whether an earlier run stored this same attachment.

        Its path may be another job's by now.
        """
        run_state = self._run_state
        if before.id not in self._earlier or run_state.inside is not None:
            return False
        if run_state.replaying:
            return True
        if path is None or before.position != run_state.position:
            return False
        return not path.exists() or path.stat().st_mtime < self._began_at

    def _copy(self, file: File, path: Path | None, data: bytes | None, too_many: bool) -> File:
        if path and not path.is_file():
            raise FileNotFoundError(f"Cannot attach {path}: there is no such file.")
        size = path.stat().st_size if path else len(data or b"")
        if too_many or size > files.MAX_BYTES:
            limit = f"A job can attach {files.MAX_COUNT} files of {files.MAX_BYTES >> 20} MiB each"
            if not path:
                raise JobError(f"{limit}.")
            return file.but(is_stored=False, note=f"{limit}, so only the path is given.")
        if self._folder:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            if path:
                shutil.copyfile(path, self._folder / file.id)
            else:
                (self._folder / file.id).write_bytes(data or b"")
        note = _EMPTY if path and not size else None
        return file.but(note=note, is_large=size > files.MAX_ARTIFACT_BYTES)


#: Takes a file's bytes, name and type.
Attach = Callable[[bytes, str, str | None], None]

_ANY = pydantic.TypeAdapter[Any](Any)
_BEGINNINGS = {
    b"\x89PNG": "image/png",
    b"\xff\xd8\xff": "image/jpeg",
    b"GIF8": "image/gif",
    b"%PDF": "application/pdf",
}


class Parts:
    """Finds the bytes and media in a result, and attaches each as a file.

    `prefix` begins the name of a file that has none, so that it replaces no other job's artifact.
    """

    def __init__(self, attach: Attach, prefix: str) -> None:
        self._attach = attach
        self._prefix = prefix
        self._names: list[str] = []

    def without_files(self, result: Any) -> Any:
        try:
            to_bytes(result)  # This is quick, and most results are plain JSON.
        except (TypeError, ValueError):
            return self._plain(result)
        return result

    def file(self, data: bytes, mime_type: str | None, name: str | None = None) -> dict[str, str]:
        known = (kind for beginning, kind in _BEGINNINGS.items() if data.startswith(beginning))
        mime_type = mime_type or next(known, "application/octet-stream")
        suffix = mimetypes.guess_extension(mime_type.partition(";")[0]) or ".bin"
        name = name or f"{self._prefix}-{len(self._names) + 1}{suffix}"
        name = files.free_name(name, self._names.__contains__)
        self._names.append(name)
        self._attach(data, name, mime_type)
        return {"artifact": name, "mime_type": mime_type}

    def _plain(self, item: Any) -> Any:
        if isinstance(item, bytes | bytearray | memoryview):
            return self.file(bytes(item), None)
        if isinstance(item, list | tuple):
            return [self._plain(each) for each in item]
        if isinstance(item, dict):
            return {key: self._plain(value) for key, value in item.items()}
        if type(item).__module__.startswith("google.genai"):
            return self._of_genai(item)
        count = len(self._names)
        fields = _ANY.dump_python(item, by_alias=True, warnings=False)
        plain = self._plain(fields) if isinstance(fields, dict) else None
        return plain if len(self._names) > count else item

    def _of_genai(self, item: Any) -> Any:
        """Types are matched by name, so that a worker need not import google-genai."""
        match type(item).__name__:
            case "Content" | "UserContent" | "ModelContent":
                return [self._of_genai(part) for part in item.parts or () if not part.thought]
            case "Part" if item.inline_data:
                return self._of_genai(item.inline_data)
            case "Part" if item.text is not None:
                return item.text
            case "Blob":
                return self.file(item.data or b"", item.mime_type, item.display_name)
            case "Image" if item.image_bytes:
                return self.file(item.image_bytes, item.mime_type)
        if not isinstance(item, pydantic.BaseModel):
            return item
        return {k: self._plain(v) for k, v in item if v is not None and k != "thought_signature"}
