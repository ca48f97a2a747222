"""Each case is played on stock ADK and on ours. Set ORACLE_SEEDS, as in 0-2000, to try others."""

import pytest
from oracle.cases import TREES, case_of, seeds
from oracle.world import World

from adk_longrun._delivery.prompt import request as prompt
from adk_longrun.testing import virtual_time


def play(case, kind):
    world = World(case, kind)
    return world, virtual_time(world.play)()


def differences(stock, ours):
    found = {}
    for what in stock.keys() | ours.keys():
        theirs, mine = stock.get(what, []), ours.get(what, [])
        if theirs != mine:
            found[what] = {
                "only stock": [each for each in theirs if theirs.count(each) > mine.count(each)],
                "only ours": [each for each in mine if mine.count(each) > theirs.count(each)],
            }
    return found


#: Each of these once showed a difference.
RARE = [434, 596, 810, 1034, 1115, 2972, 3486, 31255, 31258]


@pytest.mark.parametrize("seed", sorted({*seeds("0-107"), *RARE}))
def test_once_the_jobs_have_ended_all_is_as_on_stock_adk(seed):
    case = case_of(seed)
    _, stock = play(case, "stock")
    world, ours = play(case, "ours")
    assert not differences(stock, ours), case
    assert {job["status"] for job in world.jobs} <= {"done", "failed", "cancelled"}


@pytest.mark.parametrize("seed", seeds("0-23"))
def test_a_restartable_agent_leaves_what_an_agent_tool_does(seed):
    case = case_of(seed * len(TREES) + list(TREES).index("agent tool"))
    case.options |= {"background agent", "restartable agent"}
    for call in case.calls:  # A `temp:` key is never stored, so it cannot go to a worker.
        call.acts = [act for act in call.acts if "temp:" not in act]
    _, stock = play(case, "stock")
    _, ours = play(case, "ours")
    for facts in (stock, ours):  # Its caller's callbacks see a job's payloads, as for any job.
        for what in ("after tool", "plugin after tool", "cached"):
            facts[what] = [each for each in facts.get(what, ()) if not each.startswith('["b"')]
    assert not differences(stock, ours), case


def requests_of(world):
    for name, contents, request in world.requests:
        config = request.config.model_dump(exclude_none=True)
        if world.kind == "ours":  # An agent that can start a job is told what an update is.
            for words in (prompt.ABOUT_JOBS, prompt.ABOUT_UPDATES):
                told = config["system_instruction"].replace(f"\n\n{words}", "")
                config["system_instruction"] = told
        yield name, config, [each.model_dump(exclude_none=True) for each in contents]


@pytest.mark.parametrize("kind", ["class only", "ours"])
@pytest.mark.parametrize("seed", seeds("0-26"))
def test_an_agent_with_no_job_sends_the_very_same_requests(seed, kind):
    case = case_of(seed, slow=kind == "class only")
    case.options.discard("background agent")  # Its calls add up to more than two seconds.
    stock_world, stock = play(case, "stock")
    world, ours = play(case, kind)
    assert world.jobs == []
    assert not differences(stock, ours), case
    assert list(requests_of(world)) == list(requests_of(stock_world)), case
