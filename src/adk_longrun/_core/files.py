"""The limits on attached files, and their names."""

import itertools
import re
from collections.abc import Callable

from .text import one_line

MAX_COUNT = 20
MAX_BYTES = 250 << 20
#: An artifact is held in memory. A larger file stays in the job store, and is streamed from there.
MAX_ARTIFACT_BYTES = 20 << 20

# "user:" would widen an artifact's scope, and a slash would make it a path. Windows refuses the
# other characters and the names of its devices, and drops the dots at a name's end.
_UNSAFE = str.maketrans(dict.fromkeys(':/\\<>"|?*', "_"))
_DEVICE = re.compile(r"(CON|CONIN\$|CONOUT\$|PRN|AUX|NUL|(COM|LPT)[1-9¹²³]) *(\..*)?", re.I)


def safe_name(text: str) -> str:
    """A name that any artifact service takes for one file of the session."""
    name = one_line(text, 200, wide=False).translate(_UNSAFE).rstrip(". ")
    return f"_{name}" if _DEVICE.fullmatch(name) else name or "file"


def free_name(text: str, is_taken: Callable[[str], bool]) -> str:
    """The safe name, with a number in front if another file has that name already."""
    name = safe_name(text)
    numbered = (f"{number}-{name}" for number in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if not is_taken(each))
