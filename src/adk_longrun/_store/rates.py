"""Gives out the turns of each `RateLimit`, so that no window of its length has too many.

A granted turn is a "used" row. It counts until one window after the latest time at which its step
may begin, and only these rows decide whether a turn is granted. A step that must wait gets a
"booked" row, which keeps the waiting steps in order and tells each when to ask again.
"""

import zlib

import sqlalchemy as sa

from .._core import clock
from .._core.limits import RateRequest, RateTurn
from .._core.offloading import offloaded
from .database import Database
from .leases import shared_time
from .rows import column_text
from .tables import rates

# A timer can fire a hair before the time that it was set for.
_EARLY_SECONDS = 1e-3

_OF_THE_LIMIT = rates.c.name == sa.bindparam("limit")
_MINE = (rates.c.job_id == sa.bindparam("job")) & (rates.c.operation == sa.bindparam("asker"))
_EXPIRE = rates.delete().where(_OF_THE_LIMIT, rates.c.until <= sa.bindparam("at_the_latest"))
_DROP_MINE = rates.delete().where(_MINE)
_DROP_BOOKINGS = rates.delete().where(_OF_THE_LIMIT, rates.c.kind == "booked")


def _full_until(*kinds: str) -> sa.ScalarSelect[float]:
    """When the oldest of the newest `count` turns stops counting."""
    newest = sa.select(rates.c.until).where(_OF_THE_LIMIT, rates.c.kind.in_(kinds))
    newest = newest.order_by(rates.c.until.desc())
    return newest.offset(sa.bindparam("skip")).limit(1).scalar_subquery()


_STATE = sa.select(
    sa.select(sa.func.max(rates.c.until))
    .where(_OF_THE_LIMIT, rates.c.kind == "pause")
    .label("paused_until"),
    sa.select(sa.func.min(rates.c.at)).where(_MINE).label("booked_at"),
    _full_until("used").label("full_until"),
    _full_until("used", "booked").label("booked_until"),
)


class Rates:
    def __init__(self, database: Database) -> None:
        self.database = database
        self._state = _STATE.add_columns(shared_time(database).label("now"))

    @offloaded
    def ask(self, job_id: str, request: RateRequest) -> RateTurn:
        limit = request.limit
        name = column_text(limit.name)
        values = {"limit": name, "job": job_id, "asker": request.operation}
        with self.database.write(zlib.crc32(name.encode()) >> 1) as connection:
            asked_at = clock.now()
            state = connection.execute(self._state, values | {"skip": limit.count - 1}).one()

            def add(kind: str, until: float, **booking: object) -> None:
                connection.execute(
                    rates.insert(), {"name": name, "kind": kind, "until": until, **booking}
                )

            if request.pause is not None:
                connection.execute(_DROP_BOOKINGS, values)  # Each books again when it comes back.
                add("pause", state.now + request.pause)
                return RateTurn(is_granted=False, at=asked_at + request.pause)
            is_booked = state.booked_at is not None
            obstacles = [state.paused_until, state.full_until]
            obstacles.append(state.booked_at if is_booked else state.booked_until)
            at = max([state.now, *filter(None, obstacles)])
            counts_for = request.slack + limit.seconds
            if at > state.now + _EARLY_SECONDS:
                if not is_booked:
                    add(
                        "booked", at + counts_for, at=at, job_id=job_id, operation=request.operation
                    )
                # Anything sooner could be rounded to now, and be asked for again and again.
                wait = max(at - state.now, 2 * _EARLY_SECONDS)
                return RateTurn(is_granted=False, at=asked_at + wait)
            connection.execute(_EXPIRE, values | {"at_the_latest": state.now})
            if is_booked:
                connection.execute(_DROP_MINE, values)
            add("used", state.now + counts_for + _EARLY_SECONDS)
        return RateTurn(is_granted=True, at=asked_at)
