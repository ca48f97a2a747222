"""The offline model: commands or rules that stand in for an LLM, so an agent runs with no key."""

from ._commands import Commands
from ._replies import Reply, ask, call, compose, offer
from ._rules import OfflineModel, choose_model
from ._situation import Exchange, Situation
from ._syntax import Command

__all__ = [
    "Command",
    "Commands",
    "Exchange",
    "OfflineModel",
    "Reply",
    "Situation",
    "ask",
    "call",
    "choose_model",
    "compose",
    "offer",
]
