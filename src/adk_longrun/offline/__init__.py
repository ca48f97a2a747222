"""The offline model: a few rules that stand in for an LLM, so that a sample runs with no key."""

from ._clauses import Clause, understand
from ._jobs import JobRules
from ._replies import ask, compose
from ._rules import OfflineModel, Reply, call, choose_model
from ._situation import Exchange, Situation

__all__ = [
    "Clause",
    "Exchange",
    "JobRules",
    "OfflineModel",
    "Reply",
    "Situation",
    "ask",
    "call",
    "choose_model",
    "compose",
    "understand",
]
