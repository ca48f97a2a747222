"""A job's entries during one attempt, which its body and all its branches share."""

import asyncio
import json
from typing import Any

from ..._model.journal import Entry, by_branch, steps_among
from ..._model.redaction import Redactor
from .channel import Brief, Channel
from .places import Places


class Journal:
    """With no `brief` it stores nothing, as for a bare `Job`."""

    def __init__(
        self,
        secrets: Redactor,
        places: Places,
        brief: Brief | None = None,
        channel: Channel | None = None,
    ) -> None:
        self.secrets, self.places = secrets, places
        self.is_bare = brief is None
        self.restartable = brief is None or brief.restartable
        #: Whether the last run was cut off, and so may have got further than is stored.
        self.interrupted = bool(brief and brief.interrupted)
        self.round = brief.round if brief else 0
        entries = brief.entries if brief else []
        self.branches = by_branch(entries)
        #: Whether a cancel would have a step to undo.
        self.has_undo = any(each.undoable for each in steps_among(entries))
        #: The first thing that went wrong in the clean-up of the body or of a branch.
        self.cleanup_error: str | None = None
        self.bytes = size_of([each.value for each in entries])
        #: Held while a batch is put together and stored.
        self.saving = asyncio.Lock()
        self.channel = channel

    async def store(self, entries: list[Entry]) -> dict[str, Any] | None:
        """As `Channel.save`. The caller holds `saving`."""
        return await self.channel.save(entries) if self.channel else {}


def size_of(value: Any) -> int:
    return len(json.dumps(value))
