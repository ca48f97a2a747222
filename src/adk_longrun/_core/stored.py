"""The base of everything that is stored as JSON."""

import json
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

#: What reading damaged JSON can raise.
UNREADABLE = (ValueError, TypeError, KeyError, RecursionError)


def readable(stored: str | bytes | None) -> dict[str, Any]:
    """Parse a stored JSON object for a listing. A missing or damaged one is empty."""
    try:
        return dict(json.loads(stored or "{}"))
    except UNREADABLE:
        return {}


class Stored(BaseModel):
    """An immutable value. It keeps the keys that a later release adds, and writes them back."""

    model_config = ConfigDict(frozen=True, extra="allow", defer_build=True)

    def but(self, **changes: Any) -> Self:
        """A copy with these fields changed."""
        unknown = changes.keys() - self.__pydantic_fields__.keys()
        if unknown:
            raise TypeError(f"{type(self).__name__} has no field {min(unknown)!r}.")
        return self.model_copy(update=changes)

    def encode(self, *, without: str = "") -> str:
        # `json` escapes the NULs and lone surrogates that databases refuse.
        return json.dumps(self.model_dump(exclude={without}, exclude_defaults=True))

    @classmethod
    def decode(cls, text: str | bytes) -> Self:
        return cls.model_validate(json.loads(text))
