"""The offline model: a few rules that stand in for an LLM, so that a sample runs with no key."""

from ._clauses import Clause
from ._jobs import JobRules
from ._reader import Message, Reader, understand
from ._replies import ask, compose, conclude
from ._rules import OfflineModel, Reply, call, choose_model
from ._situation import Exchange, Situation

__all__ = [
    "Clause",
    "Exchange",
    "JobRules",
    "Message",
    "OfflineModel",
    "Reader",
    "Reply",
    "Situation",
    "ask",
    "call",
    "choose_model",
    "compose",
    "conclude",
    "understand",
]
