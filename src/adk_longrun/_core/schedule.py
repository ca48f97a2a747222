"""When a timer fires. Each refusal is worded for the model, which can then ask again."""

import math
import re
from datetime import UTC, datetime, time, timedelta, tzinfo
from datetime import timezone as fixed
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from .errors import JobError

LIFETIME_DAYS = 366
_TIME_OF_DAY = re.compile(r"(?:(today|tomorrow) +)?(\d?\d:\d\d(?::\d\d)?)", re.IGNORECASE)
_DATE_AND_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d")
_NEEDS_ZONE = (
    "A time of day needs a timezone, such as Europe/Berlin. If you do not know the user's, ask."
)
_ONE_AT_A_TIME = "set a timer for each firing with seconds or at."
_AN_INTERVAL = "give every_seconds."
_SHORTEST_INTERVAL = 60
#: The limit of a timer that the app has started. It only keeps dates within Python's range.
NO_LIMIT_DAYS = 1_000_000
#: For each field of a cron: what its step seems to count, how many of those make a whole round,
#: and what to do if the step does not divide that. Months differ in length, and so have no round.
_FIELDS = (
    ("minutes", 60, f"Use a step that divides 60, list the minutes, or {_AN_INTERVAL}"),
    ("hours", 24, f"Use a step that divides 24, list the hours, or {_AN_INTERVAL}"),
    ("days", 1, f"List the days of the month or of the week, or {_AN_INTERVAL}"),
    ("months", 12, f"Use a step that divides 12, list the months, or {_ONE_AT_A_TIME}"),
    ("weeks", 1, f"Use 1#1,1#3 for the first and third Mondays, or {_AN_INTERVAL}"),
)


class Schedule(NamedTuple):
    #: The next firing.
    due: float
    #: A name such as Europe/Berlin, or None for UTC or a bare offset.
    zone: str | None = None
    offset_seconds: float = 0
    cron: str | None = None
    #: No firing comes after this.
    ends: float = 0
    #: The seconds from one firing to the next.
    every: float | None = None

    @property
    def repeats(self) -> bool:
        return bool(self.cron or self.every)

    @property
    def local(self) -> datetime:
        return datetime.fromtimestamp(self.due, self._tz).replace(microsecond=0)

    @property
    def _tz(self) -> tzinfo:
        return ZoneInfo(self.zone) if self.zone else fixed(timedelta(seconds=self.offset_seconds))

    def in_words(self) -> str:
        at = self.local
        return f"{at:%A} {at.day} {at:%B %Y at %H:%M:%S} {self.zone or at.tzname()}"

    def after(self, now: float) -> "Schedule | None":
        """The schedule at its next firing, or None if it has no more."""
        due = None
        if self.cron:
            due = _next(self.cron, max(now, self.due), self._tz)
        elif self.every:  # It counts from when this one was due, so that it does not drift.
            missed = max(now - self.due, 0) // self.every
            due = self.due + (missed + 1) * self.every
        return self._replace(due=due) if due and due <= self.ends else None


def schedule(
    now: float,
    seconds: Any,
    at: str | None,
    cron: str | None,
    timezone: str | None,
    every: Any = None,
    lifetime_days: int = LIFETIME_DAYS,
) -> Schedule:
    if sum(map(bool, (seconds, at, cron, every))) != 1:
        raise JobError("Give exactly one of seconds (above zero), at, cron and every_seconds.")
    zone = zone_named(timezone) if timezone else None
    if cron:
        found = _recurring(now, " ".join(str(cron).split()), zone)
    elif at:
        found = _at(now, str(at).strip(), zone)
    elif every:
        found = _interval(now, _seconds(every, "every_seconds"))
    else:
        found = Schedule(now + _seconds(seconds, "seconds"))
    if found.due > now + lifetime_days * 86400:
        raise JobError(f"A timer can be set {lifetime_days} days ahead at most. {_now(now, zone)}")
    if found.repeats:
        found = found._replace(ends=found.due + lifetime_days * 86400)
    return found._replace(zone=zone.key) if zone else found


def zone_named(name: str) -> ZoneInfo:
    """Look up a timezone. An abbreviation such as EST is refused, as it ignores summer time."""
    name = str(name).strip()
    try:
        if "/" in name or name.upper() in ("UTC", "GMT"):
            return ZoneInfo(name if "/" in name else "UTC")
    except (ZoneInfoNotFoundError, ValueError, OSError):
        pass
    raise JobError(
        f"{name[:60]!r} is not a timezone's name. Give one such as America/New_York, or UTC."
    )


def _interval(now: float, seconds: float) -> Schedule:
    if seconds < _SHORTEST_INTERVAL:
        raise JobError(f"every_seconds must be {_SHORTEST_INTERVAL} or more.")
    return Schedule(now + seconds, every=seconds)


def _seconds(given: Any, name: str) -> float:
    try:
        seconds = math.nan if isinstance(given, bool) else float(given)
    except (TypeError, ValueError, OverflowError):
        seconds = math.nan
    if not seconds > 0:
        raise JobError(f"{name} must be a number above zero.")
    return seconds


def _at(now: float, text: str, zone: ZoneInfo | None) -> Schedule:
    found = _TIME_OF_DAY.fullmatch(text)
    try:
        if found:
            clock_time = time(*map(int, found[2].split(":")))  # type: ignore[arg-type]
            at = datetime.combine(datetime.fromtimestamp(now, zone or UTC), clock_time)
            at += timedelta(days=str(found[1]).lower() == "tomorrow")
        else:
            at = datetime.fromisoformat(text if _DATE_AND_TIME.match(text) else "")
    except ValueError:
        raise JobError(
            f"at must be like 2030-01-31T09:00, tomorrow 09:00 or 09:00, not "
            f"{text[:60]!r}. {_now(now, zone)}"
        ) from None
    if at.tzinfo is None:
        if zone is None:
            raise JobError(_NEEDS_ZONE)
        at = at.replace(tzinfo=zone)
        at += timedelta(days=bool(found and not found[1] and at.timestamp() <= now))
        if at.utcoffset() < at.replace(fold=1).utcoffset():  # type: ignore[operator]
            raise JobError(f"{at:%Y-%m-%d %H:%M} does not exist there: the clocks go forward.")
    if at.timestamp() <= now:
        raise JobError(f"That time has passed. {_now(now, zone)}")
    return Schedule(at.timestamp(), offset_seconds=(at.utcoffset() or timedelta()).total_seconds())


def _recurring(now: float, cron: str, zone: ZoneInfo | None) -> Schedule:
    usage = "cron takes five fields: minute, hour, day, month and weekday, as in 0 9 * * 1-5."
    fields = cron.split()
    if len(fields) != 5 or len(cron) > 200:
        raise JobError(f"{usage} It fires once a minute at most.")
    try:
        due = _next(cron, now, zone or UTC)
    except CronSimError as error:
        raise JobError(f"{error} in {cron!r}. {usage}") from None
    _refuse_surprises(fields)
    if zone is None and set(fields[1:]) != {"*"}:
        raise JobError(_NEEDS_ZONE)
    if due is None:
        raise JobError(f"{cron!r} would never fire. {usage}")
    return Schedule(due, cron=cron)


def _refuse_surprises(fields: list[str]) -> None:
    """Refuse cron that is valid but does not mean what it seems to."""
    for text, (unit, count, cure) in zip(fields, _FIELDS, strict=True):
        for term in text.split(","):
            span, _, step = term.partition("/")
            first, _, last = span.partition("-")
            if not step or int(step) == 1:
                continue
            if last:
                is_even = not (first + last).isdigit() or int(step) <= int(last) - int(first)
            else:
                is_even = count % int(step) == 0 and (int(step) < count or span == "*")
            if not is_even:
                raise JobError(f"{term!r} does not mean every {int(step)} {unit} in cron. {cure}")
    if not (fields[2].startswith("*") or fields[4].startswith("*")):
        raise JobError(
            "With both a day and a weekday, cron fires on either. Give only one of them. The first "
            "Monday of a month is 0 9 * * 1#1, and the last Friday is 0 9 * * 5L."
        )


def _next(cron: str, after: float, zone: tzinfo) -> float | None:
    """The next firing. Earlier times are skipped, since cronsim gives some in a repeated hour."""
    minute, hour, days = cron.split(maxsplit=2)
    if hour not in ("*", "*/1"):
        # cronsim takes any star for "all day", and would then skip or repeat a local time.
        cron = f"{minute.replace('*', '0-59')} {hour.replace('*', '0-23')} {days}"
    times = (each.timestamp() for each in CronSim(cron, datetime.fromtimestamp(after, zone)))
    return next((each for each in times if each > after), None)


def _now(now: float, zone: ZoneInfo | None) -> str:
    return f"It is now {Schedule(now, zone.key if zone else None).in_words()}."
