"""Masks secrets. They come from the environment, a job's context, a URL or request headers.

A result is data, so it loses only what is certainly a secret. Errors and logs often quote a
request, so they are masked `wide`: anything that looks like a secret goes too. Always mask first
and cut afterwards, since half of a secret cannot be found.
"""

import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote, urlsplit

MASK = "***"

# Names of environment variables. Most keys are not credentials, and most tokens are.
_MAYBE_CREDENTIAL = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD)$", re.IGNORECASE)
_CREDENTIAL = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|(API|ACCESS|SECRET|PRIVATE|SIGNING|ENCRYPTION)_?KEY"
    r"|(^|_)(ADMIN|APP|AUTH|CLIENT|CONSUMER|DEPLOY|FERNET|HMAC|JWT|LICENSE|MASTER|SSH|WEBHOOK"
    r"|SERVICE|SERVICE_ACCOUNT|SERVICE_ROLE|STORAGE_ACCOUNT|SUBSCRIPTION"
    r"|ANTHROPIC|GEMINI|GOOGLE|MAILGUN|OPENAI|SENDGRID|STRIPE|SUPABASE)_?KEY)$",
    re.IGNORECASE,
)
_OTHER_TOKEN = re.compile(
    r"(^|(?<!FACEBOOK)(?<!FB)_)((NEXT|PREV|START)?_?PAGE|NEXT|PAGINATION|CONTINUATION|CURSOR|RESUME|SYNC"
    r"|IDEMPOTENCY|PUBLIC|START|STOP|END|BOS|EOS|PAD|SEP|UNK|MASK|PER)_?TOKEN$",
    re.IGNORECASE,
)
_PLAIN_WORD = re.compile(r"[A-Za-z][a-z_.-]{0,15}|[A-Z_.-]{1,16}")
_SECRET_WORDS = r"(?:password|passwd|pwd|secret|token|api[_-]?key|access[_-]?key|authorization)"
SECRET_FIELD = re.compile(rf"{_SECRET_WORDS}$", re.IGNORECASE)

# Every pattern stops at quotes and backslashes, so that masked JSON is still JSON. Its first
# group is what stays.
_URL_PASSWORD = re.compile(
    r'(://[^\s/:@?#\["\\]{0,200}:)'
    r"(?!\d+[/?#,;)])"  # A port, with an @ somewhere later in the URL.
    r'([^\s/?#"\\]{1,500}|[^\s"\\]{1,500})(?=@)'
)
_WIDE = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(\bBearer +)(?=[\w.~+/=-]{8})[\w.~+/=-]+",
        r"(\bAuthorization: *(?:Basic|Bearer|Token) +)[\w.~+/=-]+",
        rf"((?:[?&](?:key|sig|[\w-]{{0,20}}signature)|{_SECRET_WORDS})=)[^\s&\"'\\]+",
        rf"({_SECRET_WORDS}(?:=|': *)')[^'\"\\]+",
        rf'({_SECRET_WORDS}": *")[^"\\]+',
        r"((?:api-key|password): +)[^\s\"'\\]+",
    )
]
_UNENCODABLE = re.compile("[\x00\ud800-\udfff]")

# The last words of a key, so "api_key" and "authToken", but not "s3_key" or "author".
_SECRET_KEY = re.compile(
    r"^key$|(token|secret|password|passwd|credential|(\b|_)auth|authorization|cookie"
    r"|(api|access|private|secret|signing)[_ -]?key)s?$",
    re.IGNORECASE,
)
_SECRET_HEADER = re.compile("auth|token|key|secret|cookie", re.IGNORECASE)

# Masking a short text or a plain word, such as the "agent" of a path, would mangle the message.
_HARMLESS = re.compile(r".{0,5}|[A-Za-z][a-z_.-]{0,15}")
_KEY_PARAMETER = re.compile(
    r"(?:^|[&;])(?:key|code|sig|auth|[\w-]*(?:token|secret|password|signature"
    r"|(?:api|access|secret|subscription)[_-]?key))=([^&;]+)",
    re.IGNORECASE,
)
# Unlike "us-central1" or "reasoningEngines", a random key mixes its digits and cases.
_RANDOM = re.compile(r"(?=.{16}).*(\d[A-Za-z]|[a-z][A-Z]{2})")


class Redactor:
    """`hide` masks the secrets that it was given. `scrub` also masks those of the environment."""

    def __init__(self, context: Any = None, callback_token: str = "") -> None:
        self._sure: set[str] = set()
        #: These are masked only `wide`.
        self._possible: set[str] = set()
        #: The environment's secrets, keyed by `wide`. They are read once, since one may be rotated
        #: while a job runs.
        self._of_environment: dict[bool, list[str]] = {}
        found = (callback_token, *_in_context(context, is_secret=isinstance(context, str)))
        self._sure.update(each for each in found if len(each) >= 6)

    def add_headers(self, headers: Mapping[str, str]) -> None:
        for name, value in headers.items():
            credential = value.rpartition(" ")[2]
            if _SECRET_HEADER.search(name) and len(credential) >= 8:
                self._sure.add(credential)

    def add_url(self, url: str) -> None:
        """Treat every part of the URL but its host and port as a possible credential."""
        parts = urlsplit(url)
        keys = _KEY_PARAMETER.findall(parts.query)
        pieces = re.split("[:/&=;]", f"{parts.username or ''}/{parts.path}/{parts.query}")
        random = [each for each in pieces if _RANDOM.match(unquote(each))]
        self._sure.update(_spellings([parts.password or parts.username or "", *keys, *random]))

        whole = [parts.netloc.rpartition("@")[0], parts.path.rstrip("/"), parts.query]
        self._possible.update(_spellings([*whole, *re.split("[:/&=;]", "/".join(whole))]))

    def hide(self, value: Any, *, wide: bool = False) -> Any:
        """Mask text or JSON that is about to be stored."""
        secrets = _longest_first(self._given(wide))
        return _hidden(value, secrets) if secrets else value

    def scrub(self, text: str, *, wide: bool = True) -> str:
        """Mask text that is about to be shown. It also replaces what cannot be encoded."""
        if wide not in self._of_environment:
            self._of_environment[wide] = _in_environment(tuple(os.environ.items()), wide)
        secrets = self._of_environment[wide]
        given = self._given(wide)
        if given:
            secrets = _longest_first([*given, *secrets])
        text = _hidden(text, secrets)
        for pattern in (_URL_PASSWORD, *(_WIDE if wide else ())):
            text = pattern.sub(rf"\1{MASK}", text)
        return encodable(text)

    def _given(self, wide: bool) -> set[str]:
        return self._sure | self._possible if wide else self._sure


def scrub(text: str, *, wide: bool = True) -> str:
    """As `Redactor.scrub`, where only the environment has secrets."""
    return Redactor().scrub(text, wide=wide)


def encodable(text: str) -> str:
    return _UNENCODABLE.sub("\ufffd", text)


def _longest_first(secrets: Iterable[str]) -> list[str]:
    return sorted(secrets, key=lambda secret: (-len(secret), secret))


def _hidden(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, str):
        for secret in secrets:
            value = value.replace(secret, MASK)
        return value
    if isinstance(value, list):
        return [_hidden(each, secrets) for each in value]
    if not isinstance(value, dict):
        return value
    hidden: dict[Any, Any] = {}
    for key, each in value.items():
        shown = _hidden(key, secrets)
        if shown in hidden:  # Two masked keys would be one, and a field would be lost.
            shown = f"{shown} {len(hidden) + 1}"
        hidden[shown] = _hidden(each, secrets)
    return hidden


@functools.lru_cache(maxsize=2)
def _in_environment(variables: tuple[tuple[str, str], ...], wide: bool) -> list[str]:
    found = []
    for name, value in variables:
        is_credential = _CREDENTIAL.search(name) and not _OTHER_TOKEN.search(name)
        if is_credential or (wide and _MAYBE_CREDENTIAL.search(name)):
            found.append(value)
        elif match := _URL_PASSWORD.search(value):
            found += [word for word in (match[2], unquote(match[2])) if value.count(word) < 2]
    # Masking a short value or a plain word would mangle ordinary text and hide little.
    kept = [each for each in found if len(each) >= 8 and not _PLAIN_WORD.fullmatch(each)]
    return _longest_first(kept)


def _in_context(value: Any, is_secret: bool) -> Iterator[str]:
    """The secrets in a job's context: text under a key that sounds secret, or under no key."""
    if isinstance(value, dict):
        for key, each in value.items():
            yield from _in_context(each, is_secret or bool(_SECRET_KEY.search(key)))
    elif isinstance(value, list):
        for each in value:
            yield from _in_context(each, is_secret)
    elif is_secret and isinstance(value, str | bytes):
        text = value if isinstance(value, str) else value.decode(errors="replace")
        # A service quotes the token without its "Bearer", and an exception quotes a repr.
        yield from (text, text.rpartition(" ")[2], repr(text)[1:-1])


def _spellings(pieces: Iterable[str]) -> list[str]:
    spellings = (spell(each) for each in pieces for spell in (str, quote, unquote))
    return [each for each in spellings if not _HARMLESS.fullmatch(each)]
