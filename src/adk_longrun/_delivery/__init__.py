"""Decides when the model gets a turn about a job, and what it reads. Start with `loop.py`.

An update is one more function response for a job's call: a milestone, a check-in, a finding, a
question or the result. `backlog.py` finds the updates that a session is owed, `plan.py` chooses
what to do, `updates.py` makes the events, and `prompt/` puts them in the model's request.
`JobAgent` and `Harness` share all of it.
"""
