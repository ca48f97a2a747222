"""Plays a conversation against offline rules, with no runner and no real jobs."""

from adk_longrun.offline import Exchange, Situation, compose

JOB_TOOLS = ("verify_order", "ask_supervisor", "export_data", "start_build")


class Stage:
    """A job stays open until `update` ends it. `tools` gives the responses of plain tools."""

    def __init__(self, rules, **tools):
        self._rules, self._tools = rules, tools
        self._history, self._messages, self._heard_at, self._news = [], [], 0, []
        self.calls, self.jobs = [], []
        #: What the agent said and called in its last reply.
        self.text, self.made = "", []

    def say(self, message):
        spoken = [each for each in self._history[self._heard_at :] if isinstance(each, str)]
        self._messages.append(("\n".join(spoken), message))
        self._heard_at = len(self._history)
        return self._reply(message)

    def update(self, job, *, turn=True, **facts):
        """With `turn` off, the update arrives together with the next message."""
        seconds = job.response["elapsed_seconds"] + 1
        job.response = {"job_id": job.response["job_id"], "elapsed_seconds": seconds, **facts}
        self._news.append(job)
        return self._reply("") if turn else self

    def did(self, tool):
        """The arguments of the last reply's calls of a tool."""
        return [each.args for each in self.made if each.name == tool]

    def running(self):
        return [job for job in self.jobs if job.response["status"] in ("in-progress", "pending")]

    def _reply(self, said):
        start, first_call = len(self._history), len(self.calls)
        for _ in range(10):
            *earlier, (asked, last_said) = self._messages
            replied, news = self._history[self._heard_at :], self._news
            now = Situation(
                said, news, self.calls, last_said, asked, self._history, replied, earlier
            )
            said, self._news = "", []
            parts = compose(self._rules(now))
            assert parts, "The rules gave no reply."
            self._history += [part.text for part in parts if part.text]
            made = [self._call(part.function_call) for part in parts if part.function_call]
            if not made or made[-1].name in ("ask_user", "keep_waiting", "wait"):
                self.text = "\n".join(e for e in self._history[start:] if isinstance(e, str))
                self.made = self.calls[first_call:]
                return self
            self._news += made
        raise AssertionError("The rules go round in a circle.")

    def _call(self, call):
        made = Exchange(call.name, call.args, {})
        self.calls.append(made)
        self._history.append(made)
        if words := call.args.get("question") or call.args.get("say"):
            self._history.append(words)
        if call.name in JOB_TOOLS:
            self.jobs.append(made)
            started = {"status": "in-progress", "elapsed_seconds": 0}
            made.response = {"job_id": f"job-{len(self.jobs)}", **started}
        elif job_id := call.args.get("job_id"):
            [job] = [each for each in self.jobs if each.response["job_id"] == job_id]
            if status := {"cancel_job": "cancelled", "answer_job": "in-progress"}.get(call.name):
                self.update(job, turn=False, status=status)
            made.response = dict(job.response)
        else:
            made.response = self._tools.get(call.name, {})
        return made
