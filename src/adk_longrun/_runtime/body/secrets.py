"""Hides a job's own secrets from its errors, logs and progress messages."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from ..._model.text import environment_secrets, scrub

# The last words of a key, so "api_key" and "authToken", but not "s3_key" or "author".
_SECRET_KEY = re.compile(
    r"^key$|(token|secret|password|passwd|credential|(\b|_)auth|authorization|cookie"
    r"|(api|access|private|secret|signing)[_ -]?key)s?$",
    re.IGNORECASE,
)
_SHORTEST = 6


class Secrets:
    """The callback token, and the context's texts that have no key or one that sounds secret."""

    def __init__(self, context: Any = None, callback_token: str = "") -> None:
        found = {callback_token, *_texts(context, isinstance(context, str))}
        self._texts = sorted((each for each in found if len(each) >= _SHORTEST), key=len)

    @functools.cached_property
    def _of_environment(self) -> list[str]:
        return environment_secrets(wide=False)

    def hide_all(self, text: str) -> str:
        """Also hides the environment's secrets, which may be renewed while the job is open."""
        return scrub(self.hide(text), self._of_environment, wide=False)

    def hide(self, value: Any) -> Any:
        if not self._texts:
            return value
        if isinstance(value, dict):
            return {key: self.hide(each) for key, each in value.items()}
        if isinstance(value, list):
            return [self.hide(each) for each in value]
        if isinstance(value, str):
            for secret in reversed(self._texts):
                value = value.replace(secret, "***")
        return value


def _texts(value: Any, is_secret: bool) -> Iterator[str]:
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _texts(each, is_secret or bool(_SECRET_KEY.search(key)))
    elif isinstance(value, list):
        for each in value:
            yield from _texts(each, is_secret)
    elif is_secret and isinstance(value, str | bytes):
        text = value if isinstance(value, str) else value.decode(errors="replace")
        # A service quotes the token without its "Bearer", and an exception quotes a repr.
        yield from (text, text.rpartition(" ")[2], repr(text)[1:-1])
