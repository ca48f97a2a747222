"""Finds ADK's private names, and says which one a release has changed."""

import functools
import inspect
import pkgutil
from typing import Any

import google.adk

WORKS_WITH = "google-adk>=2.16.1,<2.18"


def _changed(name: str) -> ImportError:
    return ImportError(
        f"adk-longrun needs {name}, which is missing or changed in google-adk "
        f"{google.adk.__version__}. It works with {WORKS_WITH}. "
        "Install that, or a newer adk-longrun."
    )


@functools.cache
def internal(name: str, *parameters: str) -> Any:
    """Import a private name of ADK's, and check that it takes these parameters.

    The name is looked up on first use, so a change in ADK breaks only the features that need it.
    """
    try:
        found = pkgutil.resolve_name(f"google.adk.{name}")
    except (ImportError, AttributeError) as error:
        raise _changed(name) from error
    if parameters and not inspect.signature(found).parameters.keys() >= set(parameters):
        raise _changed(name)
    return found


def private(owner: object, name: str) -> Any:
    """A private attribute of one of ADK's objects."""
    if not hasattr(owner, name):
        raise _changed(f"{type(owner).__name__}.{name}")
    return getattr(owner, name)
