"""The offline model: a few rules that stand in for an LLM, so that a sample runs with no key."""

from ._rules import OfflineModel, Reply, call, choose_model
from ._situation import Exchange, Situation

__all__ = ["Exchange", "OfflineModel", "Reply", "Situation", "call", "choose_model"]
