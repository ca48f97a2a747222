"""A mocked Gemini and virtual time. The pytest fixtures are in `adk_longrun.testing.plugin`."""

from ..offline import call
from ._gemini import MockGemini, api_error
from ._virtual_time import virtual_time

__all__ = ["MockGemini", "api_error", "call", "virtual_time"]
