"""Decides what an operator's retry keeps of a failed job's journal."""

import itertools

from .._model.errors import JobRefused
from .._model.journal import Entry, StepEntry, carried_over, steps_among
from .._model.record import Record

_FIND_OUT = "Find out whether it took effect."


def kept_entries(failed: Record, entries: list[Entry], force: bool) -> list[Entry]:
    """Raises `JobRefused` if the retry is a risk and is not forced."""
    whole = [each for each in entries if each.state != "damaged"]
    lost = [_lost_entry(whole)] if len(whole) < len(entries) else []
    kept = carried_over(whole + lost, keeps_failures=failed.outcome.code_differs)
    unsafe = [each for each in steps_among(kept) if each.is_cut_off and each.once]
    risk = None
    if unsafe:
        title = unsafe[0].but(purpose=None).title
        risk = f"Its {title} was cut off, and is not safe to repeat. {_FIND_OUT}"
    elif changed := [each for each in steps_among(whole) if each.changed]:
        risk = (
            f"Work that changed the variable {changed[0].changed!r} would run again. "
            "Mend its code first."
        )
    elif lost:
        risk = f"Part of its journal is damaged, so a finished step may run again. {_FIND_OUT}"
    elif failed.activity.cleaned_up and kept and not failed.options.retries_afresh:
        risk = (
            "Its clean-up has run, so what its finished steps made may be gone. "
            "It is safer to have the agent start a new job."
        )
    if risk and not force:
        raise JobRefused(
            f"{failed.id} is not retried. {risk} "
            "To run it regardless, retry with --force (force=True)."
        )
    kept = [each for each in kept if each not in unsafe]
    if force and failed.outcome.code_differs:  # Its steps and polls accept other arguments.
        kept = [each.but(arguments={}) if each.arguments else each for each in kept]
    return [] if failed.options.retries_afresh else kept


def _lost_entry(whole: list[Entry]) -> Entry:
    """A damaged entry runs again, like an undone one. It stood at the first gap in the history."""
    moments = {n for each in whole if not each.branch for n in (each.entered, each.left)}
    gap = next(number for number in itertools.count(1) if number not in moments)
    return StepEntry(name="?", state="undone", began_at=0, left=gap)
