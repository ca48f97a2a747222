"""Makes a case from a seed: a tree of agents, what their models call, and the app around them."""

import itertools
import os
import random
from dataclasses import dataclass, field

from support.story import WAYS

#: The agents that have a model, and whether each is a step, whose user cannot speak meanwhile.
TREES = {
    "single": {"a": False},
    "transfer": {"a": False, "b": False},
    "sequence": {"a": True, "b": True},
    "loop": {"a": True, "b": True},
    "parallel": {"a": True, "b": True},
    "agent tool": {"a": False, "b": True},
    "single_turn": {"a": False, "b": True},
    "task": {"a": False, "b": True},
    "workflow": {"a": True, "b": True},
}
WITH_A_CALLER = ("agent tool", "single_turn", "task")
PLUGINS = (
    *("watch", "cache", "guardrail", "redact"),
    *("logging", "debug", "filter", "instruction", "retry tool", "retry model"),
    *("integrity", "files", "multimodal"),
)
KEYS = ("x", "user:x", "app:x", "temp:x")
MESSAGES = 2


@dataclass
class Call:
    tag: str
    #: "work" is async, "block" is sync, "guarded" needs a confirmation, and "plain" is not wrapped.
    tool: str
    seconds: float
    #: Each is a verb and a key or a name. Those before "sleep" happen as the call begins.
    acts: list[str]

    @property
    def args(self):
        return {"tag": self.tag, "seconds": self.seconds, "acts": self.acts}


@dataclass
class Case:
    seed: int
    tree: str
    way: str
    #: For each message and agent, the replies of its model. Each is a list of calls, or a name.
    script: list[dict[str, list]]
    plugins: list[str]
    #: Some of "resumable", "streaming", "static instruction", "schema", "compaction", "rewind",
    #: "callbacks", "agent callbacks", "unhandled errors", "slow threads" and "background agent".
    options: set[str] = field(default_factory=set)

    @property
    def calls(self):
        return [call for reply in _replies(self.script) for call in reply]


def seeds(usual):
    first, _, last = os.environ.get("ORACLE_SEEDS", usual).partition("-")
    return range(int(first), int(last or first) + 1)


def case_of(seed, slow=True):
    """With `slow` off, every call is quick, so that no job starts."""
    rng = random.Random(seed)
    tree = list(TREES)[seed % len(TREES)]
    way = WAYS[seed // len(TREES) % len(WAYS)]
    chances = {
        "resumable": 0.3,
        "streaming": 0.3,
        "static instruction": 0.3,
        "compaction": 0.2,
        "rewind": 0.2,
        "callbacks": 0.7,
        # A pushed turn is a run of its own, and no run is open for a late error.
        "agent callbacks": 0.5 * (way == "following" or all(TREES[tree].values())),
        "unhandled errors": 0.3 * (way == "following" and tree in ("sequence", "loop", "workflow")),
        # A plain agent's interim replies cannot be exempted from a schema.
        "schema": 0.2 * (way != "pushed to a plain agent"),
        "slow threads": 0.5 * slow,
        "background agent": 0.6 * (tree == "agent tool"),
    }
    options = {name for name, chance in chances.items() if rng.random() < chance}
    plugins = [name for name in PLUGINS if rng.random() < 0.25]
    tags = (f"t{number}" for number in itertools.count(1))
    script = [_turn(rng, tree, tags, slow, is_first=not n) for n in range(MESSAGES)]
    if "slow threads" in options:  # Only a sync call waits for one that has gone to the background.
        for reply in _replies(script):
            reply.sort(key=lambda call: call.tool == "block")
    return Case(seed, tree, way, script, plugins, options)


def _replies(script):
    replies = (reply for turn in script for own in turn.values() for reply in own)
    return [reply for reply in replies if isinstance(reply, list)]


def _turn(rng, tree, tags, slow, is_first):
    turn = {}
    for name, is_step in TREES[tree].items():
        count = rng.choice([1, 1, 2])
        turn[name] = [_reply(rng, tree, name, is_step, tags, slow) for _ in range(count)]
    if tree in WITH_A_CALLER:
        turn["a"].insert(rng.randrange(2), "b")
    if tree == "transfer" and is_first:
        by_a_tool = [Call(next(tags), "work", 0, ["set x", "sleep", "transfer"])]
        turn["a"].append(rng.choice(["transfer", by_a_tool]))

    last = turn["b" if "b" in turn else "a"][-1]
    if tree in ("loop", "parallel") and rng.random() < 0.6:
        last[-1].acts.append("escalate")
    elif tree in ("single", "transfer", "sequence") and len(last) == 1 and rng.random() < 0.3:
        last[0].acts.append("skip")
    elif tree in ("sequence", "workflow") and rng.random() < 0.2:
        last[0].acts.append("end")
    return turn


def _reply(rng, tree, agent, is_step, tags, slow):
    # Two branches that race for a key have no one right result.
    keys = [key + agent for key in KEYS] if tree == "parallel" else KEYS
    # No two calls end at the same moment, and every one in a parallel branch takes its time.
    lengths = [7, 11, 30, 45] if slow else [0.2, 0.3, 0.7, 1.1]
    lengths = [each * (1.013 if agent == "b" else 1) for each in rng.sample(lengths, 3)]
    calls = []
    for seconds in lengths[: rng.choice([1, 1, 2, 3])]:
        tool = rng.choice(["work", "work", "work", "block", "plain"])
        if tree == "parallel":
            tool = "work"
        elif tool == "block" or rng.random() < 0.2:
            seconds = 0
        acts = [
            f"{rng.choice(['set', 'count', 'append', 'push', 'put', 'read'])} {rng.choice(keys)}"
            for _ in range(rng.randrange(4))
        ]
        acts += [act for act in ("artifact", "widget", "object", "refuse") if rng.random() < 0.15]
        # A stopped branch's early writes stay in stock's snapshot, though they are never stored.
        acts.insert(0 if tree == "parallel" else rng.randrange(len(acts) + 1), "sleep")
        if rng.random() < 0.12:
            acts.append("raise")
        calls.append(Call(next(tags), tool, seconds, acts))
    if not is_step and tree != "task" and rng.random() < 0.2:
        calls[0].tool = "guarded"
        if len(calls) > 1:  # It runs on the next message, and would win a key from its siblings.
            calls[0].acts = [act + "g" if " " in act else act for act in calls[0].acts]
    return calls
