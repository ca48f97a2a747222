"""What `background` tools returned, for the callbacks that know a result by its class.

A stored result is JSON, which a callback that masks only some model's instances would let through.
So it is given the object itself. If this process does not have that, the result is withheld.
"""

import copy
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

from google.genai import types
from pydantic import BaseModel

from .. import _runtime
from .._model.errors import JobError

_MOST = 256
_kept = OrderedDict[str, Any]()


def keep(job_id: str, result: Any) -> bool:
    """Say whether the result needed keeping."""
    if needed := _has_objects(result):
        _kept[job_id] = result
        if len(_kept) > _MOST:
            _kept.popitem(last=False)
    return needed


async def had_objects(job_id: str) -> bool:
    engine = await _runtime.get()
    late = (await engine.get(job_id)).late
    return bool(late and late.had_objects)


def of(job_id: str) -> Any:
    if job_id not in _kept:
        raise JobError("Its objects are not in this process, so the callbacks cannot check them.")
    return copy.deepcopy(_kept[job_id])


def _has_objects(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_has_objects, value.values() if isinstance(value, Mapping) else value))
    is_file = isinstance(value, types.Part | types.Blob | types.Content)
    return not is_file and (isinstance(value, BaseModel) or is_dataclass(value))
