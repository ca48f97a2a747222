"""Keeps the secrets in an MCP server's or an A2A agent's URL out of what a job says.

Any part of a URL but its host and port may be a credential, and HTTP clients quote all of it.
"""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import quote, unquote, urlsplit

from .errors import JobError
from .text import scrub

# Masking a short text or a plain word, such as the "agent" of a path, would mangle the message.
_HARMLESS = re.compile(r".{0,5}|[A-Za-z][a-z_.-]{0,15}")
_ANY_URL = re.compile(r"(https?://)(?:[^\s/]*@)?([^\s/?#]+?)([/?#]\S*?)?(?=['\".,:)]*(?:\s|$))")


class Address:
    def __init__(self, url: str) -> None:
        parts = urlsplit(url)
        whole = [parts.netloc.rpartition("@")[0], parts.path.rstrip("/"), parts.query]
        pieces = [*whole, *re.split("[:/&=;]", "/".join(whole))]
        spellings = {spell(each) for each in pieces for spell in (str, quote, unquote)}
        secrets = [each for each in spellings if not _HARMLESS.fullmatch(each)]
        self._secrets = sorted(secrets, key=len, reverse=True)

    def hide(self, text: str) -> str:
        """For the server's own words, whose links to other places are worth keeping."""
        return scrub(text, self._secrets, wide=False)

    def hide_in_error(self, text: str) -> str:
        """A redirect or an agent's card can lead to another secret URL, so each one is cut."""
        return self.hide(_ANY_URL.sub(lambda url: url[1] + url[2] + "/***" * bool(url[3]), text))

    @contextmanager
    def hidden_in_errors(self) -> Iterator[None]:
        """An error that tells too much is replaced, since a job keeps its traceback and causes."""
        try:
            yield
        except JobError:  # Ours, and it ends a job where a ConnectionError would be retried.
            raise
        except Exception as error:
            told = "".join(traceback.format_exception(error))
            if self.hide_in_error(told) == told:
                raise
            cause = str(error).partition("\nFor more information")[0]  # httpx's link to MDN
            raise ConnectionError(self.hide_in_error(cause) or type(error).__name__) from None
