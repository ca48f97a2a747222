"""Finds the function of a job, and never another one.

A record names its function three ways. `instance` is the very object that was called, which only
the calling process has. `function` is the name that other processes know it by. `tied` says that
this name fits several functions, so that only the instance will do.
"""

import inspect
import threading
from typing import Any

from .._model.function import JobFunction
from .._model.identity import identity, is_made, qualified_name, unhashed
from .._model.record import Record


class Registry:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._instances: dict[str, JobFunction] = {}
        self._keys: dict[str, str] = {}
        #: For each name in the store, the functions that answer to it. Two or more are a tie.
        self._by_key: dict[str, list[JobFunction]] = {}
        #: The identity behind each explicit name, with what that leaves out.
        self._named: dict[str, object] = {}

    def add(self, function: JobFunction) -> None:
        own = identity(function.body)
        key = function.stored_name or own
        whole = (own, unhashed(function.body))
        with self._lock:
            if function.stored_name and self._named.setdefault(key, whole) != whole:
                raise ValueError(
                    f"The name {key!r} is taken by another function, or by this one holding other "
                    "values. Put what differs, such as the tenant, in the name."
                )
            rivals = [] if function.stored_name else self._by_key.get(key, [])
            self._by_key[key] = [*(each for each in rivals if _ties(each, function)), function]
            self._instances[function.instance], self._keys[function.instance] = function, key

    def free_names(self) -> None:
        """Let the next test make its own function of a name that an earlier test used."""
        self._named.clear()

    def key(self, function: JobFunction) -> str:
        return self._keys[function.instance]

    def is_tied(self, function: JobFunction) -> bool:
        """Whether another process, given only the name, could come to a different body."""
        known = self._by_key[self.key(function)]
        if len(known) > 1:
            return True
        return not function.stored_name and known[0].body != function.body

    def find(self, record: Record) -> JobFunction | None:
        if own := self._instances.get(record.instance or ""):
            return own
        candidates = [] if record.tied else self._candidates(record)
        return candidates[0] if len(candidates) == 1 else None

    def is_ambiguous(self, record: Record) -> bool:
        return len(self._candidates(record)) > 1

    def _candidates(self, record: Record) -> list[JobFunction]:
        if record.function in self._by_key or record.instance:
            return self._by_key.get(record.function, [])
        # Format 1 knew a function by its qualified name, and numbered namesakes from "#2" on.
        namesakes, number = self.named(record.function), record.function.partition("#")[2]
        return [] if number and len(namesakes) == 1 else namesakes

    def functions(self) -> list[JobFunction]:
        """All that are current. A reloaded module's earlier ones are not."""
        with self._lock:
            return [each for known in self._by_key.values() for each in known]

    def runnable(self) -> dict[str, JobFunction]:
        """Those that run as jobs, which a person's task does not, by name in the store."""
        return {self.key(each): each for each in self.functions() if not each.question}

    def named(self, stored_name: str) -> list[JobFunction]:
        """Those that a job of this name might be for. `find` is the judge."""
        if known := self._by_key.get(stored_name):
            return known
        name = stored_name.partition("#")[0]
        return [each for each in self.functions() if qualified_name(each.body) == name]

    def tool_names(self) -> set[str]:
        return {each.name for each in self.functions()}


def _ties(old: JobFunction, new: JobFunction) -> bool:
    """Whether two functions of one name are rivals. A reloaded one just replaces the old."""
    if old.body == new.body:
        return False
    if is_made(old.body) and _line(old) != _line(new):
        return True
    return _code(old) is _code(new)


def _code(function: JobFunction) -> Any:
    return getattr(inspect.unwrap(function.body), "__code__", None)


def _line(function: JobFunction) -> int | None:
    return getattr(_code(function), "co_firstlineno", None)


registry = Registry()
