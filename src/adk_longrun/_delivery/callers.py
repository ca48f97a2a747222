"""What a job keeps of the run that started it, and how a process finds that app's plugins."""

import sys
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from typing import Any

from google.adk.agents import InvocationContext, RunConfig
from google.adk.apps import App
from google.adk.plugins import BasePlugin, PluginManager
from google.adk.sessions import BaseSessionService

from .. import _adk
from .._core.identity import new_instance
from .._core.record import Caller
from . import services, trees

Plugins = tuple[BasePlugin, ...]

#: The size of `_kept`. An app that makes a runner for each request makes new plugins each time.
_MAX_KEPT = 1024
_OURS = "adk_longrun."

_lock = threading.Lock()
#: The plugin objects that jobs were started under, by `Caller.plugins_id`.
_kept = OrderedDict[str, Plugins]()
#: For each app, the plugins that it has run with in this process, by their names. Newest last.
_seen: dict[str, dict[tuple[str, ...], Plugins]] = {}


class JobSessionService:
    """A base for the session service of an agent that runs inside a job."""

    #: The outer job's `Caller`, which the inner agent's jobs inherit.
    caller: Caller


def note_runner(app: str, service: BaseSessionService, manager: PluginManager) -> None:
    """Remember the app's plugins, and make its session service cancel a deleted session's jobs."""
    services.end_jobs_on_delete(service)
    plugins = app_plugins(manager)
    names = _names(plugins)
    with _lock:
        seen = _seen.setdefault(app, {})
        seen.pop(names, None)
        seen[names] = plugins


def note_run(ctx: InvocationContext) -> None:
    outer = _adk.outermost_run(ctx)
    if not isinstance(outer.session_service, JobSessionService):
        note_runner(outer.app_name, outer.session_service, outer.plugin_manager)


def caller_of(ctx: InvocationContext) -> Caller:
    """The `Caller` to store with a job that this run starts."""
    outer = _adk.outermost_run(ctx)
    if isinstance(outer.session_service, JobSessionService):
        return outer.session_service.caller
    plugins = app_plugins(outer.plugin_manager)
    # A pushed turn's own config has only the model calls that are left, so use the harness's.
    harness = outer.plugin_manager.get_plugin(trees.HARNESS_PLUGIN)
    config = getattr(harness, "run_config", None) or outer.run_config or RunConfig()
    return Caller(
        session=None if outer is ctx else outer.session.id,
        plugins=_names(plugins),
        plugins_id=_keep(plugins) if plugins else None,
        max_llm_calls=config.max_llm_calls,
    )


def plugins_of(app: str, caller: Caller) -> Plugins | None:
    """The plugins that a job was started under, or the app's present ones if they include those.

    None if this process has neither.
    """
    with _lock:
        seen = _seen.get(app, {})
        same = _kept.get(caller.plugins_id or "")
        if same is None and caller.plugins is not None:
            same = seen.get(caller.plugins)
        newest_first = list(reversed(seen.values()))
    if same is not None:
        return same
    for plugins in (*newest_first, *_in_modules(app)):
        if set(_names(plugins)).issuperset(caller.plugins or ()):
            return plugins
    return None if caller.plugins else ()


def _in_modules(app: str) -> Iterator[Plugins]:
    """The plugins of each imported module's `app` that has this name, or is in a folder of it."""
    for name, module in list(sys.modules.items()):
        found: Any = getattr(module, "__dict__", {}).get("app")
        if issubclass(type(found), App) and app in (found.name, *name.split(".")):
            yield tuple(found.plugins)


def _keep(plugins: Plugins) -> str:
    """Keep these plugin objects, and return the id that finds them again."""
    with _lock:
        for key, kept in reversed(_kept.items()):
            if list(map(id, kept)) == list(map(id, plugins)):
                _kept.move_to_end(key)
                return key
        key = new_instance()
        _kept[key] = plugins
        if len(_kept) > _MAX_KEPT:
            _kept.popitem(last=False)
        return key


def app_plugins(manager: PluginManager) -> Plugins:
    """The runner's plugins, without those that this library has added."""
    return tuple(each for each in manager.plugins if not type(each).__module__.startswith(_OURS))


def _names(plugins: Sequence[BasePlugin]) -> tuple[str, ...]:
    return tuple(plugin.name for plugin in plugins)
