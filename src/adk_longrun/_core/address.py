"""Keeps the secrets of an MCP server's or an A2A agent's address out of errors and logs.

HTTP clients quote the whole of a URL, and a server may quote a header.
"""

import logging
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from .errors import JobError
from .redaction import MASK, Redactor

_ANY_URL = re.compile(r"(https?://)(?:[^\s/]*@)?([^\s/?#]+?)([/?#]\S*?)?(?=['\".,:)]*(?:\s|$))")

#: The address that the current task is talking to.
_in_use: ContextVar["Address | None"] = ContextVar("address", default=None)


class Address(Redactor):
    """A `Redactor` for the secrets in one server's URL and headers."""

    def __init__(self, url: str) -> None:
        super().__init__()
        self.add_url(url)

    def hide_in_words(self, text: str) -> str:
        """Mask text that the server wrote. Its links to other places are kept."""
        return self.scrub(self.hide(text, wide=True), wide=False)

    def hide_in_error(self, text: str) -> str:
        """Mask an error, and cut every URL in it to its origin.

        A redirect or an agent's card can lead to another URL that holds a secret.
        """
        return self.hide_in_words(_ANY_URL.sub(_origin_only, text))

    @contextmanager
    def hidden_in_errors(self) -> Iterator[None]:
        """Replace an exception that shows a secret, since a job stores its traceback and causes."""
        try:
            yield
        except JobError:  # A JobError ends the job, but a ConnectionError would be retried.
            raise
        except Exception as error:
            told = "".join(traceback.format_exception(error))
            if self.hide_in_error(told) == told:
                raise
            cause = str(error).partition("\nFor more information")[0]  # httpx's link to MDN
            raise ConnectionError(self.hide_in_error(cause) or type(error).__name__) from None

    @contextmanager
    def hidden_in_logs(self) -> Iterator[None]:
        """Masks what any library logs from this task, and from the tasks that it starts."""
        factory = logging.getLogRecordFactory()
        if not isinstance(factory, _MaskedRecords):
            logging.setLogRecordFactory(_MaskedRecords(factory))
        token = _in_use.set(self)
        try:
            yield
        finally:
            _in_use.reset(token)


class _MaskedRecords:
    """A record factory, since a filter covers one logger and the SDKs have dozens."""

    def __init__(self, make: Callable[..., logging.LogRecord]) -> None:
        self._make = make

    def __call__(self, *args: Any, **options: Any) -> logging.LogRecord:
        record = self._make(*args, **options)
        address = _in_use.get()
        if address:
            with suppress(Exception):  # A handler reports a message that cannot be formatted.
                told = record.getMessage()
                hidden = address.hide_in_error(told)
                if hidden != told:
                    record.msg = hidden
                    record.args = ()
            if record.exc_info:
                told = logging.Formatter().formatException(record.exc_info)
                hidden = address.hide_in_error(told)
                if hidden != told:
                    record.exc_info = None
                    record.exc_text = hidden
        return record


def _origin_only(url: re.Match[str]) -> str:
    scheme, host, rest = url.groups()
    return f"{scheme}{host}/{MASK}" if rest else f"{scheme}{host}"
