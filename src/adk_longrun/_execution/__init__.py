"""Runs a job's body: its steps, waits and replay.

Nothing here touches the store, so it can all run in a child process.

Start with `job.py`, the handle that a body holds. `operations.py` has the parts behind it.
"""
