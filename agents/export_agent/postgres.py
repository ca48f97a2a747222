"""What a PostgreSQL source needs: Python's types cannot hold all of its values."""

from typing import Any, cast

import psycopg
import sqlalchemy as sa
from psycopg.abc import Buffer
from psycopg.adapt import Loader
from psycopg.types.multirange import MultirangeInfo
from psycopg.types.range import RangeInfo
from psycopg.types.string import TextLoader

from .formats import JsonText


def keep_values_as_stored(connection: sa.Connection) -> None:
    adapters = cast(psycopg.Connection[Any], connection.connection.driver_connection).adapters
    for kind in adapters.types:
        if kind.name == "interval" or isinstance(kind, RangeInfo | MultirangeInfo):
            adapters.register_loader(kind.oid, TextLoader)
        elif kind.name in ("json", "jsonb"):
            adapters.register_loader(kind.oid, _JsonLoader)
        elif kind.name in ("date", "time", "timetz", "timestamp", "timestamptz"):
            adapters.register_loader(kind.oid, _MomentLoader)


class _JsonLoader(Loader):
    def load(self, data: Buffer) -> JsonText:
        return JsonText(bytes(data).decode())


class _MomentLoader(Loader):
    """A date or time, or the server's own text for one such as `infinity` or `24:00:00`."""

    def __init__(self, oid: int, context: Any = None) -> None:
        super().__init__(oid, context)
        usual = psycopg.adapters.get_loader(oid, self.format)
        assert usual is not None
        self._usual = usual(oid, context)

    def load(self, data: Buffer) -> Any:
        try:
            return self._usual.load(data)
        except psycopg.DataError:
            return bytes(data).decode()
