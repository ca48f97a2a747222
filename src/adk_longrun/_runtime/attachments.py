"""Reads the files that a body has attached, so that the store can carry them to the user."""

from pathlib import Path
from typing import NamedTuple

from .._model.record import digest

MAX_FILES = 20
MAX_FILE_BYTES = 20 << 20
FILE_BLOBS = "file:"
TOO_BIG = f"Over {MAX_FILE_BYTES >> 20} MiB, so only the path is given."


def file_blob(path: str) -> str:
    return FILE_BLOBS + digest(path)


class File(NamedTuple):
    path: str
    #: Its size and the time of its last change.
    stamp: tuple[int, int]
    data: bytes | None = None
    #: Why there is no data.
    note: str | None = None


class Attachments:
    """A body may go on writing to a file that it has attached, so each change is stored again."""

    def __init__(self) -> None:
        self._stamps: dict[str, tuple[int, int]] = {}

    def are_new(self, paths: list[str]) -> bool:
        return any(path not in self._stamps for path in paths)

    def read_changed(self, paths: list[str]) -> list[File]:
        files = []
        for count, path in enumerate(paths):
            try:
                status = Path(path).stat()
                file = File(path, (status.st_size, status.st_mtime_ns))
                if self._stamps.get(path) == file.stamp:
                    continue
                if count >= MAX_FILES:
                    file = file._replace(note=f"Only the first {MAX_FILES} files are kept.")
                elif status.st_size > MAX_FILE_BYTES:
                    file = file._replace(note=TOO_BIG)
                else:
                    file = file._replace(data=Path(path).read_bytes())
                files.append(file)
            except OSError:  # It is gone, or is on another machine. The store keeps what it has.
                if path not in self._stamps:
                    files.append(File(path, (0, 0)))
        return files

    def stored(self, files: list[File]) -> None:
        self._stamps.update((file.path, file.stamp) for file in files)
