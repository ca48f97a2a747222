"""Finds the function that runs a job.

A record names its function in two ways. `instance` identifies the object that was called, which
only the calling process has. `function` is the name by which other processes know it. A closure or
a bound method with no `name=` is process-local: its jobs can run only on that object.

No decorator runs when a function is unpickled, so it registers then, as a new instance with the
name that it had.
"""

import copyreg
import inspect
import threading
import weakref
from typing import Any

from .._core.function import JobFunction
from .._core.identity import Captured, new_instance, qualified_name
from .._core.record import Record


class Registry:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._instances = weakref.WeakValueDictionary[str, JobFunction]()
        self._named: dict[str, JobFunction] = {}
        #: The values that each named function had captured when it was defined.
        self._captured: dict[str, Captured] = {}
        #: The names that no other code may take.
        self._taken: set[str] = set()
        #: Every tool's name, so that a session with none of them need not open the store.
        self.tool_names: set[str] = set()

    def add(self, function: JobFunction) -> None:
        name = function.key
        with self._lock:
            old = self._named.get(name) if name in self._taken else None
            if old and not function.is_local and _are_made_by_one_factory(old, function):
                old.make_local()
                function.make_local()
            elif old and not function.is_local and _code_of(old) != _code_of(function):
                raise ValueError(
                    f"The name {name!r} is taken by other code, or by an adapter with another "
                    "address or other credentials. Give each a name= of its own."
                )
            elif not (function.is_local or function.question):
                captured = Captured(function.body)
                if old and _share_code(old, function):  # If not, its module has been reloaded.
                    _refuse_a_difference(function, captured.difference(self._captured[name]))
                self._named[name] = function
                self._captured[name] = captured
                self._taken.add(name)
            self._instances[function.instance] = function
            self.tool_names.add(function.name)

    def free_names(self) -> None:
        """Let the next test make its own function of a name that an earlier test used."""
        self._taken.clear()

    def find(self, record: Record) -> JobFunction | None:
        own = self._instances.get(record.code.instance or "")
        return own if own or record.code.process_local else self.named(record.function)

    def named(self, name: str) -> JobFunction | None:
        function = self._named.get(name)
        return None if function is None or function.is_local else function

    def runnable(self) -> dict[str, JobFunction]:
        """The functions whose jobs any process may run, by name."""
        with self._lock:
            return {name: each for name, each in self._named.items() if not each.is_local}


def _code_of(function: JobFunction) -> object:
    """Identifies a function's definition.

    It stays the same when its module is edited and reloaded.
    """
    code = getattr(function.body, "__code__", None)
    place = code if function.name == "<lambda>" else getattr(code, "co_qualname", None)
    return qualified_name(function.body), place, function.remote


def _are_made_by_one_factory(old: JobFunction, new: JobFunction) -> bool:
    """Closures from one factory share their code, even if they pose as a module's functions."""
    is_unnamed = not (old.options.name or new.options.name)
    return is_unnamed and _share_code(old, new)


def _share_code(old: JobFunction, new: JobFunction) -> bool:
    first, second = (getattr(inspect.unwrap(each.body), "__code__", None) for each in (old, new))
    return old.body != new.body and first is second


def _refuse_a_difference(function: JobFunction, variable: str | None) -> None:
    """Refuse two closures under one name: after a restart, all jobs would run in the last one."""
    if variable:
        raise ValueError(
            f"The name {function.key!r} is taken by a function with the same code and another "
            f"{variable!r}, so one's jobs could run in the other. Put what differs in the name, "
            f'as in name=f"{function.name} for {{tenant}}".'
        )


def _pickle(function: JobFunction) -> tuple[Any, ...]:
    if function.options.isolation and function.body.__module__ == "__main__":
        raise TypeError(
            f'{function.name} has isolation="process", and a child of the process that unpickles '
            "it could not import this script. Define it in a module that both processes have."
        )
    # The state is set apart from the object's creation, since a body can refer to its own tool.
    return object.__new__, (JobFunction,), vars(function), None, None, _unpickle


def _unpickle(function: JobFunction, state: dict[str, Any]) -> None:
    vars(function).update(state, instance=new_instance())
    registry.add(function)


registry = Registry()
copyreg.pickle(JobFunction, _pickle)
