"""What all offline agents do about their jobs: report, check, cancel and answer them."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from google.genai import types

from .._model.record import FINAL
from ._answers import chosen
from ._clauses import Clause, Grammar, only_acknowledges
from ._replies import FENCED, ask, compose, escaped, fenced
from ._rules import Reply, call
from ._situation import Exchange, Situation, job_starts

_CANCELLED_BY = {"operator": " An operator cancelled it.", "user": " You cancelled it."}


@dataclass
class JobRules:
    """Rules for the jobs of one tool. The agent needs `JobTools`."""

    #: The tool that starts them.
    tool: str
    #: Words for a job, given its arguments: "the CSV export of orders".
    subject: Callable[[dict[str, Any]], str]
    #: What follows the subject when a job is done, given its result: "passed."
    outcome: Callable[[Any], str]
    #: What a job does after a restart. One with steps does not begin again.
    restarted: str = "began again"

    def jobs(self, now: Situation) -> list[Exchange]:
        """The call that started each job, oldest first."""
        return list(job_starts([each for each in now.calls if each.name == self.tool]).values())

    def report(self, now: Situation) -> list[types.Part]:
        """The news, once for each job. With a message, mere progress is left out."""
        pieces: list[Reply] = [
            str(each.response["error"])
            for each in now.news
            if "error" in each.response and "job_id" not in each.response
        ]
        for job in self.jobs(now):
            news = [each for each in now.news if _id(each) == _id(job)]
            if news and not (now.said and now.facts(job).get("status") == "in-progress"):
                pieces += self._describe(now, job, news)
        return compose(*pieces)

    def answer(self, now: Situation, clauses: list[Clause]) -> Reply | None:
        """The reply to a message that answers, cancels or asks after jobs; otherwise None."""
        if passed_on := self._pass_on(now):
            return passed_on
        wishes = [each for each in clauses if each.verb and each.mood in ("request", "unclear")]
        refusals = [each for each in clauses if each.mood == "refusal"]
        if cancels := [each for each in wishes if each.verb == "cancel"]:
            return self._cancel(now, cancels, refusals)
        if wishes:
            return None
        if questions := [each for each in clauses if each.about_work]:
            return self._check(now, [name for each in clauses for name in each.names], questions)
        if refusals:
            going = [job for job in self._open(now) if "question_id" not in now.facts(job)]
            return " ".join(["All right.", *(f"{self._title(job)} goes on." for job in going)])
        return "You are welcome." if any(each.mood == "thanks" for each in clauses) else None

    def question(self, now: Situation) -> types.Part | None:
        """Gives the user the turn if a job awaits their answer. Use it when nothing else is due."""
        if not (job := self._asking(now)):
            return None
        put = ask(self._wording(now, job))
        asks = [e for e in now.replied if isinstance(e, Exchange) and e.name == "ask_user"]
        changed = {_id(each) for each in now.news if _id(each) and "check_in" not in each.response}
        stands = asks and call("ask_user", **asks[-1].args) == put and _id(job) not in changed
        return call("keep_waiting") if stands or (asks and not changed) else put

    def _asking(self, now: Situation) -> Exchange | None:
        """Questions are put one at a time, so that a "yes" has one meaning."""
        # An answer that was refused counts too: somebody else has given one.
        answers = [each.args for each in now.calls if each.name == "answer_job"]
        answered = [(each.get("job_id"), each.get("question_id")) for each in answers]
        for job in self._open(now):
            facts = now.facts(job)
            is_open = "question_id" in facts and (_id(job), facts["question_id"]) not in answered
            if is_open and not facts.get("operator_only"):
                return job
        return None

    def _wording(self, now: Situation, job: Exchange) -> str:
        facts = now.facts(job)
        how = f" Say {' or '.join(facts['choices'])}." if facts.get("choices") else ""
        return f"{self._title(job)} asks: {' '.join(facts['message'].split())}{how}"

    def _pass_on(self, now: Situation) -> Reply | None:
        """A message can answer only the question that was put last."""
        *_, last = "", *re.findall(r"(?m)^.*(?:\?| asks: ).*", FENCED.sub("", now.asked))
        clauses = Grammar({}).clauses(now.last_said)
        for job in reversed(self.jobs(now)):
            if not last.startswith(escaped(f"{self._title(job)} asks: ")):
                continue
            facts = now.facts(job)
            if "question_id" not in facts or last != escaped(self._wording(now, job)):
                is_late = chosen(clauses, "", ["yes", "no"])
                return f"{self._title(job)} no longer waits for that answer." if is_late else None
            if choices := facts.get("choices"):
                answer = chosen(clauses, facts["message"], choices)
            else:
                is_aside = any(each.verb or each.mood == "question" for each in clauses)
                answer = None if is_aside or only_acknowledges(clauses) else now.last_said
            ids = {key: facts[key] for key in ("job_id", "question_id")}
            return call("answer_job", **ids, answer=answer) if answer else None
        return None

    def _open(self, now: Situation) -> list[Exchange]:
        return [job for job in self.jobs(now) if now.facts(job).get("status") not in FINAL]

    def _title(self, job: Exchange) -> str:
        subject = self.subject(job.args)
        return subject[:1].upper() + subject[1:]

    def _cancel(self, now: Situation, wanted: list[Clause], spared: list[Clause]) -> Reply:
        running = self._open(now)
        if not running:
            return "Nothing is running, so there is nothing to cancel."
        kept = [job for job in running for each in spared if each.names and _is(job, each.names)]
        fits = [[j for j in running if j not in kept and _is(j, each.names)] for each in wanted]
        if not all(len(fit) == 1 or (fit and w.every) for fit, w in zip(fits, wanted, strict=True)):
            options = "; ".join(self.subject(job.args) for job in running)
            return ask(f'Running now: {options}. Which shall I cancel? Name it, or say "all".')
        picked = list(dict.fromkeys(job for fit in fits for job in fit))
        if any(each.mood == "unclear" for each in wanted):
            return ask(f"Shall I cancel {' and '.join(self.subject(j.args) for j in picked)}?")
        return [call("cancel_job", job_id=_id(job)) for job in picked]

    def _check(self, now: Situation, names: list[str], questions: list[Clause]) -> Reply:
        jobs, note = self.jobs(now), []
        named = [job for job in jobs if names and _is(job, names)]
        if named := named or [job for job in jobs if any(_is(job, [name]) for name in names)]:
            jobs = list({self.subject(job.args): job for job in named}.values())
        elif names or not jobs:
            about = f" for {' or '.join(names)}" if names else ""
            jobs, note = self._open(now), [f"I see no job{about} in this conversation."]
        elif not any(each.every for each in questions):
            jobs = self._open(now) or [job for job in jobs if job in now.news] or jobs[-1:]
        told = [job for job in now.news if job.response.get("status") in FINAL]
        return [*note, *(call("check_job", job_id=_id(job)) for job in jobs if job not in told)]

    def _describe(self, now: Situation, job: Exchange, news: list[Exchange]) -> Iterator[Reply]:
        facts = {k: v for each in news for k, v in each.response.items()} | now.facts(job)
        has_ended = facts.get("status") in FINAL
        checked = any(each.name == "check_job" for each in news)
        title = self._title(job)
        restarts = facts.get("restarts", 0)
        times = f" {restarts} times" if restarts > 1 else ""
        restart = f"{title} {self.restarted}, because its process had stopped{times}."
        if restarts and not _has_said(now, job, restart):
            yield restart
        elif now.said and facts.get("status") in ("done", "failed"):
            yield f"{title} went on while you were away."
        for each in (answers := [each for each in news if each.name == "answer_job"]):
            yield f"I gave {self.subject(job.args)} your answer: {each.args['answer']}."
        is_fresh = (facts.get("status"), facts.get("progress", "0%")) == ("in-progress", "0%")
        is_first = news == [job] and not (restarts or _has_said(now, job, title))
        state = "has started." if is_fresh and is_first else self._state(facts)
        goes_on = checked and facts.get("state") == "running" and not has_ended
        is_asking = facts.get("status") == "pending" and not facts.get("operator_only")
        if has_ended or not (answers or (is_asking and not checked)):
            yield f"{title} {state}{' It goes on.' if goes_on else ''}"
        for file in facts.get("files", ()):
            if "note" in file and "artifact" in file:
                yield f"{file['artifact']}: {file['note']}"
            elif "note" in file:
                yield f"There is no download of {file.get('path', 'some files')}. {file['note']}"
        facts.setdefault("log", facts.get("details", {}).get("log_tail"))
        wants_log = checked and re.search(r"(?i)\b(logs?|output)\b", now.last_said)
        if facts.get("log") and (wants_log or facts.get("status") in ("failed", "cancelled")):
            yield ["Its log ends:", fenced(str(facts["log"]))]

    def _state(self, facts: dict[str, Any]) -> str:
        match facts:
            case {"status": "done", "result": result}:
                return self.outcome(result)
            case {"status": "failed", "error": error}:
                return f"failed. {error}"
            case {"status": "cancelled"}:
                return f"is cancelled.{_CANCELLED_BY.get(facts.get('cancelled_by', ''), '')}"
            case {"status": "pending"}:
                return f"waits for {'an operator' if facts.get('operator_only') else 'an answer'}."
            case {"state": "queued" | "orphaned"} if not facts.get("restarts"):
                return f"is waiting to run. {facts.get('message', '')}"
            case {"status": "in-progress", "progress": progress}:
                return f"is at {progress}."
        return "is done." if facts.get("status") == "done" else "is under way."


def _id(exchange: Exchange) -> Any:
    return exchange.response.get("job_id")


def _is(job: Exchange, names: list[str]) -> bool:
    own = {str(value).lower() for value in [*job.args.values(), _id(job)]}
    return {name.lower() for name in names} <= own


def _has_said(now: Situation, job: Exchange, words: str) -> bool:
    """Whether the model has said this since it started the job."""
    since = now.history[now.history.index(job) :] if job in now.history else now.history
    return any(escaped(words) in each for each in since if isinstance(each, str))
