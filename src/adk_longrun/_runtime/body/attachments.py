"""`Job.attach`: copies a file at the call, to a private folder from which the attempt stores it."""

import secrets
import shutil
import threading
import time
from contextlib import suppress
from pathlib import Path

from ..._model import files
from ..._model.errors import JobError
from ..._model.record import File
from .tally import Tally, in_branch

_EMPTY = "It was empty when the job attached it, and that is when a file is copied."
# A file system's clock can lag a little behind the process's: by up to 16 ms on Windows.
_CLOCK_SLACK_SECONDS = 0.02


class Attachments:
    """With no `folder`, as for a bare `Job`, it checks a file and copies nothing."""

    def __init__(self, tally: Tally, folder: Path | None) -> None:
        self._tally, self._folder = tally, folder
        self._began_at = time.time() - _CLOCK_SLACK_SECONDS
        #: The files that earlier runs stored.
        self._earlier = {file.id for file in tally.files.values()}
        #: The path behind each name that this run has attached.
        self._paths: dict[str, str | None] = {}
        self._lock = threading.Lock()

    def attach(
        self, path: Path | None, data: bytes | None, name: str | None, mime_type: str | None
    ) -> None:
        tally, source = self._tally, None if path is None else str(path)
        if (branch := in_branch.get()) and branch.replaying:
            return
        with self._lock:
            if path and name is None:
                name = files.free_name(path.name, lambda each: self._is_anothers(each, source))
            name = files.safe_name(name or "")
            self._paths[name], before = source, tally.files.get(name)
            if before and self._is_repeat(before, path):
                return
            file = File(
                id=secrets.token_hex(16),
                path=source,
                mime_type=mime_type,
                step=tally.inside,
                position=tally.position,
            )
            is_one_too_many = name not in list(tally.files)[: files.MAX_COUNT] and (
                len(tally.files) >= files.MAX_COUNT
            )
            tally.attach(name, self._copy(file, path, data, is_one_too_many))
            if before and self._folder:
                with suppress(OSError):  # It has been stored already.
                    (self._folder / before.id).unlink()

    def _is_anothers(self, name: str, source: str | None) -> bool:
        """A new run of the same code may have put its file in another temporary folder."""
        if (file := self._tally.files.get(name)) is None:
            return False
        if name in self._paths:
            return self._paths[name] != source
        return file.path != source and file.step != self._tally.inside

    def _is_repeat(self, before: File, path: Path | None) -> bool:
        """Whether an earlier run stored this very attach. The path may be another job's by now."""
        tally = self._tally
        if before.id not in self._earlier or tally.inside is not None:
            return False
        if tally.replaying:
            return True
        if path is None or before.position != tally.position:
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
