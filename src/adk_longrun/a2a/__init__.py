"""`remote_agent`: a task of an A2A agent as a job."""

from importlib.util import find_spec

if not find_spec("a2a") or not find_spec("a2a.helpers"):
    raise ImportError("adk_longrun.a2a needs a2a-sdk 1: install adk-longrun with its [a2a] extra.")

from ._executor import CancellingExecutor
from ._remote import remote_agent

__all__ = ["CancellingExecutor", "remote_agent"]
