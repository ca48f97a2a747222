"""Lets a graph that was cut short reuse its earlier jobs, so that it does not run them twice."""

import math

from google.adk.agents import InvocationContext
from google.adk.plugins import BasePlugin
from google.adk.tools import ToolContext
from google.adk.workflow import BaseNode, Workflow

from .. import _adk, _engine
from .._core import clock, transitions
from .._core.errors import JobError
from .._core.queries import Filter
from .._core.record import Record
from .._delivery import graphs, trees
from .._delivery.memo import transcript_of
from .._delivery.plugins import HarnessPlugin
from .._delivery.routing import PipelineSteps
from .._delivery.transcript import scope_of
from .._engine.job_cache import JobCache
from .._engine.registry import registry
from .nodes import failure_of

_PLUGIN = "adk_longrun_graphs"
#: For how long after a run was cut short a new run may reuse its finished jobs.
_REUSE_SECONDS = 3600


def is_in_graph(context: ToolContext) -> bool:
    """Whether the caller is a graph's node. An agent that is a node remembers no earlier run."""
    agent = context.get_invocation_context().agent
    return bool(context.node) or (
        isinstance(agent, _adk.HookedAgent) and agent.mode == "single_turn"
    )


def is_under_harness(ctx: InvocationContext) -> bool:
    """Whether this is a harness's run, and its root is a graph."""
    plugin = ctx.plugin_manager.get_plugin(trees.HARNESS_PLUGIN)
    run = plugin.runs.get(scope_of(ctx.session)) if isinstance(plugin, HarnessPlugin) else None
    return bool(run and run.is_graph)


def watch(ctx: InvocationContext) -> None:
    """Give the runner a plugin that hears when a graph's run has ended."""
    if not ctx.plugin_manager.get_plugin(_PLUGIN):
        ctx.plugin_manager.register_plugin(_EndOfGraph(_PLUGIN))


class _EndOfGraph(BasePlugin):
    """Once a graph has run to its end, its jobs can no longer be reused."""

    async def after_run_callback(self, *, invocation_context: InvocationContext) -> None:
        ctx = invocation_context
        engine = _engine.current()
        transcript = transcript_of(ctx.session)
        run = ctx.invocation_id
        if (
            not engine
            or graphs.open_requests(transcript, run)
            or isinstance(ctx.agent, PipelineSteps)
        ):
            return
        jobs = await engine.store.find(Filter(scope=scope_of(ctx.session)))
        jobs = [
            job
            for job in jobs
            if job.graph.in_graph or (job.graph.node and not job.delivery.delivered)
        ]
        used = [job for job in jobs if graphs.is_used_by(job, run, transcript)]
        is_stopped = ctx.is_aborted or _adk.is_closing_early()
        if not used or (is_stopped and not graphs.jobs_of_ended_runs(transcript, used)):
            return
        # Earlier runs' jobs are released too, unless one of those is still open.
        for job in jobs if all(job.final or job in used for job in jobs) else used:
            await engine.apply(job.id, lambda each, _: transitions.leave_graph(each))


async def earlier_job(new: Record, context: ToolContext) -> Record | None:
    """The job of an earlier run that does what `new` would, now joined to this call, or None."""
    watch(context.get_invocation_context())
    engine = await _engine.get()
    transcript = transcript_of(context.session)
    # Jobs in these states may have left the cache, so they are read from the store.
    states = ["failed", "cancelled"] if new.graph.node else ["done"]
    which = Filter(scope=new.scope, function=new.function, states=states)
    found = [*JobCache.of(new.scope).records(), *await engine.store.find(which)]
    jobs = sorted({job.id: job for job in found}.values(), key=lambda job: job.created_at)
    own = [job for job in jobs if new.calls[0] in job.calls]
    if new.graph.node and own:
        return _own_job(own, context)
    jobs = [
        job
        for job in jobs
        if job.graph.in_graph and not (job.graph.node and job.delivery.delivered)
    ]
    in_graph = jobs
    ended = graphs.jobs_of_ended_runs(transcript, jobs, _last_nodes(context)) if jobs else ()
    jobs = [
        job
        for job in jobs
        # An agent's open job is left out, since `engine.start` joins that.
        if job.id not in ended
        and (job.graph.node if new.graph.node else not job.graph.node and job.state == "done")
    ]

    def claim(job: Record, now: float) -> Record:
        return job if _is_used_in_this_run(job, context) else transitions.join_graph(job, new)

    for job in jobs:
        is_usable = (
            job.state != "failed" and not job.outcome.cancelled_by and _is_same_call(job, new)
        )
        if is_usable and _is_reusable(job, in_graph, context):
            await _refuse_if_it_may_have_ended(job, in_graph, context)
            job = await engine.apply(job.id, claim)
            if new.calls[0] in job.calls:
                return job
    for job in jobs:
        is_same_node = job.calls[-1].rpartition("-")[2] == new.calls[0].rpartition("-")[2]
        if is_same_node and not job.final and not _is_used_in_this_run(job, context):
            raise JobError(
                f"The graph is still waiting for the job of an earlier message, {job.id}. "
                "Send that message again to go on, or cancel the job."
            )
    return None


def _is_reusable(job: Record, others: list[Record], context: ToolContext) -> bool:
    """Whether its result may be reused: nobody was asked for it, and it is not stale."""
    transcript = transcript_of(context.session)
    run = context.invocation_id
    if not job.final or graphs.is_used_by(job, run, transcript):
        return True
    if job.graph.has_asked:
        return False
    # The run's start decides, so that a slow node before this one makes no difference.
    times = (event.timestamp for event in transcript.events if event.invocation_id == run)
    began_at = next(times, clock.now())
    return began_at <= graphs.last_active_at(job, transcript, others, run) + _REUSE_SECONDS


async def _refuse_if_it_may_have_ended(
    job: Record, others: list[Record], context: ToolContext
) -> None:
    """Raise if it cannot be known whether the graph's last run ended or crashed.

    A new runner that resumes a graph after its last job never gets our plugin. If the last node
    then gives no output, the session looks the same either way.
    """
    transcript = transcript_of(context.session)
    jobs = graphs.jobs_of_possibly_ended_run(job, transcript, others, _nodes_near_the_end(context))
    if not jobs or job.graph.graph_goes_on:
        return
    engine = await _engine.get()
    for each in jobs:
        await engine.apply(each.id, lambda it, _: transitions.leave_graph(it))
    raise JobError(
        f"The graph's last run may have ended or been cut short, after {job.name} was done. "
        "Nothing has been started. Send the message again to run all its jobs anew. "
        "To avoid this, have the graph's last node return a value."
    )


def _has_been_raised(job: Record) -> bool:
    return job.delivery.delivered or bool(job.graph.node and job.graph.node.has_raised)


def _own_job(own: list[Record], context: ToolContext) -> Record | None:
    """Which of this node's jobs in this run to go on with. None lets the node start a new one."""
    untaken = [job for job in own if job.state == "done" or not _has_been_raised(job)]
    if untaken:
        return untaken[-1]
    # ADK counts a node's attempts from one again each time that its graph is resumed.
    configs = [node.retry_config for node in _nodes(context) if not isinstance(node, Workflow)]
    limits = [
        5 if each.max_attempts is None else each.max_attempts or 1 for each in configs if each
    ]
    # A harness resumes a graph by itself, and that must not count as a user's retry.
    is_limited = limits or is_under_harness(context.get_invocation_context())
    if own[-1].state == "cancelled" or (is_limited and len(own) >= math.prod(limits)):
        raise failure_of(own[-1])
    return None


def _nodes(context: ToolContext | None) -> list[BaseNode]:
    """The calling node, and those that it runs in. The root is last."""
    return [*filter(None, [context.node]), *_nodes(context.parent_ctx)] if context else []


def _last_nodes(context: ToolContext) -> set[str]:
    """The names of the root graph's nodes from which no edge leads on."""
    edges = _edges(context)
    return {to for _, to in edges} - {source for source, _ in edges}


def _nodes_near_the_end(context: ToolContext) -> set[str]:
    """The names of the root graph's nodes from which it can end with no further job."""
    edges = _edges(context)
    found = _last_nodes(context)
    while True:
        plain = found.difference(registry.tool_names)
        before = {source for source, to in edges if to in plain}
        if before <= found:
            return found
        found |= before


def _edges(context: ToolContext) -> list[tuple[str, str]]:
    roots = [node for node in _nodes(context)[-1:] if isinstance(node, Workflow)]
    edges = roots[0].graph.edges if roots and roots[0].graph else []
    return [(edge.from_node.name, edge.to_node.name) for edge in edges]


def _is_same_call(job: Record, new: Record) -> bool:
    same_call = job.function == new.function and job.inputs.args_digest == new.inputs.args_digest
    same_inputs = job.inputs.private_digest == new.inputs.private_digest
    return same_call and (same_inputs or bool(job.retry_of))


def _is_used_in_this_run(job: Record, context: ToolContext) -> bool:
    """Whether this run has had the job already, as in an earlier round of a loop."""
    transcript = transcript_of(context.session)
    if job.graph.node:
        return graphs.is_used_by(job, context.invocation_id, transcript)
    # An agent that is resumed gets its input again, so its own calls before that are forgotten.
    return any(
        call.event.invocation_id == context.invocation_id
        and (
            call.event.node_info.path != context.node_path
            or call.position > transcript.last_message
        )
        for call in filter(None, map(transcript.calls.get, job.calls))
    )
