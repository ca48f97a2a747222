"""Keeps the user's next message with the agent that they were talking to, across an update.

ADK gives a message to the last agent that has written an event. An update's turn is taken by the
agent that started the job, which may have handed the conversation on long ago.
"""

import re

from google.adk.agents import BaseAgent, InvocationContext, LlmAgent
from google.adk.events import Event

from .. import _adk
from .._model.marks import Speech, Update
from . import trees
from .reading import from_model, mark_of, text_of
from .transcript import Transcript

_QUESTION_MARK = re.compile(r"\?(?![\w=&])|[\uff1f\u061f]")


def of(transcript: Transcript, ctx: InvocationContext) -> str | None:
    """The agent that ADK would give a message to now, if there is a choice."""
    if not isinstance(ctx.agent, BaseAgent) or ctx.live_request_queue or trees.is_step(ctx):
        return None
    root = ctx.agent.root_agent
    if not (isinstance(root, LlmAgent) and root.sub_agents):
        return None
    for event in reversed(transcript.events):
        actions = event.actions
        is_note = actions.agent_state is not None or actions.end_of_agent
        if event.author == "user" or is_note or (event.error_code and not event.content):
            continue
        for name in filter(None, (actions.transfer_to_agent, event.author)):
            if trees.can_be_picked(root.find_agent(name), root):
                return name
    return root.name


def wants_the_next_message(turn: list[Event]) -> bool:
    """Whether a turn has asked the user something, or has passed the conversation on."""
    for event in turn:
        mark = mark_of(event)
        if isinstance(mark, Update) and mark.question:
            return True
        if isinstance(mark, Speech) and mark.hand_back:
            return True
        if any(call.name == _adk.TRANSFER for call in event.get_function_calls()):
            return True
        if event.actions.transfer_to_agent:
            return True
    replies = [text_of(event) for event in turn if from_model(event)]
    return bool(replies and _QUESTION_MARK.search(replies[-1]))
