"""Makes a job's text safe to show: no secrets, nothing unencodable, and a bounded size.

A result is data, so it loses only what is surely a secret. Errors and logs are read for their
gist and often quote a request, so they get the `wide` patterns too.
"""

import functools
import json
import os
import re
from itertools import islice
from typing import Any
from urllib.parse import unquote

MAX_SHOWN_CHARS = 16_000
LINE_CHARS = 1000
#: Pydantic cannot read a stored event that is nested 200 deep.
_MAX_DEPTH = 100
_MASK = "***"
# Text is cut before it is masked. This much more is kept, so that no secret is cut in two.
_MARGIN = 4000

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
_SECRET_FIELD = re.compile(rf"{_SECRET_WORDS}$", re.IGNORECASE)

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
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_UNENCODABLE = re.compile("[\x00\ud800-\udfff]")


def environment_secrets(wide: bool) -> list[str]:
    """The environment's secrets, longest first."""
    return _secrets_in(tuple(os.environ.items()), wide)


@functools.lru_cache(maxsize=2)
def _secrets_in(variables: tuple[tuple[str, str], ...], wide: bool) -> list[str]:
    found = []
    for name, value in variables:
        is_credential = _CREDENTIAL.search(name) and not _OTHER_TOKEN.search(name)
        if is_credential or (wide and _MAYBE_CREDENTIAL.search(name)):
            found.append(value)
        elif match := _URL_PASSWORD.search(value):
            found += [word for word in (match[2], unquote(match[2])) if value.count(word) < 2]
    # Masking a short value or a plain word would mangle ordinary text and hide little.
    kept = [each for each in found if len(each) >= 8 and not _PLAIN_WORD.fullmatch(each)]
    return sorted(kept, key=len, reverse=True)


def scrub(text: str, secrets: list[str] | None = None, *, wide: bool = True) -> str:
    """Mask secrets, and replace what cannot be stored."""
    for secret in environment_secrets(wide) if secrets is None else secrets:
        text = text.replace(secret, _MASK)
    for pattern in (_URL_PASSWORD, *(_WIDE if wide else ())):
        text = pattern.sub(rf"\1{_MASK}", text)
    return _UNENCODABLE.sub("\ufffd", text)


def one_line(text: str, limit: int = LINE_CHARS, *, wide: bool = True) -> str:
    return printable(_shown(" ".join(text.split()), limit, environment_secrets(wide), wide))


def printable(text: str) -> str:
    """Replace the control characters that a terminal would act on, but for tab and newline."""
    return _CONTROL.sub("\ufffd", text)


def bounded(
    value: Any, limit: int = MAX_SHOWN_CHARS, *, wide: bool = False, depth: int = _MAX_DEPTH
) -> tuple[Any, bool]:
    """Mask JSON and shrink it to `limit` characters. Also says whether anything was cut.

    Long strings and lists lose their middles, so their ends and the small fields beside them
    survive. The work grows with `limit`, not with the size of `value`.
    """
    if not isinstance(value, str | list | dict):
        return value, False
    secrets, room = environment_secrets(wide), limit

    def within(room: int) -> tuple[Any, bool] | None:
        # Masking can shorten the text, so a pass gives up only when it is far over the limit.
        attempt = _Shrinking(room, secrets, wide, budget=2 * limit if depth else float("inf"))
        try:
            shown = attempt.shrink(value, depth)
        except OverflowError:
            return None
        fits = not depth or len(json.dumps(shown, ensure_ascii=False)) <= limit
        return (shown, attempt.was_cut) if fits else None

    while not (best := within(room)):
        room, depth = (room // 2, depth) if room > 8 else (room, depth // 2)
    step = room // 2 if best[1] and depth else 0
    while step:  # Twice the room was too much. Find how much more does fit.
        if better := within(room + step):
            best, room = better, room + step
        step //= 2
    return best


class _Shrinking:
    """One pass that keeps `room` items of each collection, and `room * 8` characters of a text."""

    def __init__(self, room: int, secrets: list[str], wide: bool, budget: float) -> None:
        self._room, self._secrets, self._wide, self._budget = room, secrets, wide, budget
        self.was_cut = False

    def shrink(self, item: Any, depth: int) -> Any:
        if isinstance(item, str):
            self._measure(item)
            return self._ends_of(item)
        self._spend(3)
        if not isinstance(item, list | dict):
            return item
        kept = min(len(item), self._room) if depth else 0
        self.was_cut |= kept < len(item)
        rest = f"[{len(item) - kept} more cut]"
        if isinstance(item, list):
            last = kept // 4 if kept < len(item) else 0
            head = [self.shrink(each, depth - 1) for each in item[: kept - last]]
            tail = [self.shrink(each, depth - 1) for each in item[len(item) - last :]]
            return head if kept == len(item) else [*head, rest, *tail]
        pairs = dict(self._pair(key, item[key], depth - 1) for key in islice(item, kept))
        return pairs if kept == len(item) else {**pairs, "...": rest}

    def _ends_of(self, text: str) -> str:
        room = self._room * 8
        mask = functools.partial(scrub, secrets=self._secrets, wide=self._wide)
        if len(text) <= room + 2 * _MARGIN:
            head = tail = mask(text)
            size = len(head)
            if size <= room:
                return head
        else:  # A secret may be cut in two at the inner edge of either piece, so the edges go.
            head, size = mask(text[: room + _MARGIN])[: -_MARGIN // 2], len(text)
            tail = mask(text[-room - _MARGIN :])[_MARGIN // 2 :]
        head, tail = head[: room - room // 4], tail[-(room // 4) :]
        return f"{head}[{size - len(head) - len(tail)} characters cut]{tail}"

    def _pair(self, key: Any, value: Any, depth: int) -> tuple[Any, Any]:
        """A key is never masked: two masked keys would be one, and a field would be lost."""
        if isinstance(key, str):
            if self._wide and isinstance(value, str) and _SECRET_FIELD.search(key[-20:]):
                value = _MASK
            self._measure(key)
            key = _UNENCODABLE.sub("\ufffd", _cut(key, self._room * 8))
        return key, self.shrink(value, depth)

    def _measure(self, text: str) -> None:
        self.was_cut |= len(text) > self._room * 8
        self._spend(2 + min(len(text), self._room * 8))

    def _spend(self, characters: int) -> None:
        self._budget -= characters
        if self._budget < 0:
            raise OverflowError


def _shown(text: str, limit: int, secrets: list[str], wide: bool) -> str:
    head = text[: limit + _MARGIN]
    masked = scrub(head, secrets, wide=wide)
    if len(head) == len(text):
        return _cut(masked, limit)
    kept = masked[: min(limit, max(0, len(masked) - _MARGIN // 2))]
    return f"{kept}[{len(text) - len(kept)} characters cut]"


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}[{len(text) - limit} characters cut]"
