"""`Commands`: rules that serve any agent, and do only what the user has typed or confirmed."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from google.genai import types

from .._core.errors import JobError
from .._core.record import FINAL
from . import _guess, _news
from ._arguments import Choices, Tools
from ._phrases import Meaning, Phrase, WrongValue
from ._replies import (
    ARGUMENT,
    OFFER,
    Reply,
    after,
    buttons_of,
    call,
    code,
    compose,
    fenced,
    is_question,
    last_question,
    literal,
    markdown,
    offer,
    question_of,
    text_of,
    with_buttons,
    words_of,
)
from ._situation import Exchange, Situation, job_starts
from ._syntax import Command, Mistake, choice_in, is_quoted, parse, plain, quote, write, yes_or_no

_BUILT_IN = ("help", "status", "cancel", "answer")
_BUILT_IN_PHRASES = [
    Phrase("What can you do?", "help"),
    Phrase("Is it done?", "status"),
    Phrase("Is it done yet?", "status"),
    Phrase("How is it going?", "status"),
    Phrase("What is the status?", "status"),
    Phrase("Show the log", "status"),
    Phrase("cancel all", "cancel all=true"),
]
_NAMED_JOB = re.compile(r"(?i)(status|cancel)\s+(job-\w+)")
#: These are the model's own means of talking, and no commands.
_INTERNAL = ("ask_user", "keep_waiting", "answer_job")
#: These are commands, but help leaves them out, since `status` and `cancel` do their work.
_UNLISTED = ("list_jobs", "check_job", "cancel_job", "nudge_job", "wait")
_NOT_A_COMMAND = "That is not a command that I know."
_WHICH_TO_CANCEL = "Say one of these."
_MOST_BUTTONS = 6
_MOST_CHOICES = 30
_MOST_JOBS = 20


class Commands:
    """Rules that run a tool only for a command, a phrase, or a yes to a command that they offered.

    Args:
        phrases: Whole sentences, each with the commands that it means.
        choices: For an argument's name, the values that a phrase or an answer may give it.
        required: For an optional argument's name, whether it must be asked for just now.
    """

    def __init__(
        self,
        phrases: Mapping[str, Meaning] | None = None,
        *,
        choices: Mapping[str, Choices] | None = None,
        required: Mapping[str, Callable[[], bool]] | None = None,
    ) -> None:
        self._phrases = [Phrase(text, meaning) for text, meaning in (phrases or {}).items()]
        self._choices = choices or {}
        self._required = required or {}

    @property
    def examples(self) -> list[str]:
        """The first few phrases, for a page to show as buttons."""
        return [each.example for each in self._phrases[:_MOST_BUTTONS]]

    def __call__(self, now: Situation) -> Reply:
        tools = self._tools(now)
        news = compose(*(self.tell(now, each) for each in _one_for_each_job(now.news)))
        answer: Reply | None = []
        if now.said:
            answer = self._or_the_error(tools, lambda: self._answer(now, tools))
        reply = compose(news, _NOT_A_COMMAND if answer is None else answer)
        if any(part.function_call and not is_question(part) for part in reply):
            return self._deliverable(now, reply)

        said = [text_of(reply)]
        so_far = replace(now, history=now.history + said, replied=now.replied + said)
        step = compose(self.decide(so_far), self._job_question(so_far))
        if any(map(is_question, reply)):
            step = [part for part in step if not _ends_turn(part)]
        elif answer is None and not any(map(is_question, step)):
            step = [part for part in step if not _ends_turn(part)]
            step += compose(self._or_the_error(tools, lambda: self._guess(now, tools)))
        return self._deliverable(now, compose(reply, step))

    # A subclass words things in its own way, and decides, by overriding these.

    def subject(self, job: Exchange) -> str:
        """Words for a job, such as "the CSV export"."""
        if job.name == "set_timer":
            return f'the reminder "{job.args.get("note", "")}"'
        return f"the job {write([Command(job.name, job.args)])[:200]}"

    def outcome(self, job: Exchange, result: Any) -> str:
        """What follows the subject of a job that is done."""
        if result is None or job.name == "set_timer":
            return "is done."
        return f"is done: {_news.in_words(result)}"

    def tell(self, now: Situation, news: Exchange) -> Reply | None:
        """What to say about a new response. A job's is told once, whichever calls got it."""
        if "job_id" in news.response:
            return self._tell_of_job(now, news)
        if _lacks_a_timezone(news):
            return _ask_for(self._tools(now), [Command(news.name, news.args)], "timezone")
        if "error" in news.response and news.name != "keep_waiting":
            return after("That did not work.", _news.in_words(news.response["error"]))
        if news.name in _INTERNAL:
            return None
        if news.name == "list_jobs" and "jobs" in news.response:
            return self._listed(news.response["jobs"])
        return after(f"{news.name} gives:", _news.in_words(news.response))

    def decide(self, now: Situation) -> Reply | None:
        """A step of the agent's own, once the news is told and the message is answered."""
        return None

    def run(self, now: Situation, commands: list[Command]) -> Reply:
        """Carry out commands that the user has typed or confirmed."""
        replies: list[Reply] = []
        for name, args in commands:
            if name in now.tools:
                replies.append(call(name, **args))
            elif name == "status":
                replies.append(self._status(now, args))
            elif name == "cancel":
                replies.append(self._cancel(now, args))
            elif name == "answer":
                passed_on = self._pass_on(now, str(args.get("choice", "")))
                replies.append(passed_on or "No job is waiting for that answer.")
            else:
                replies.append(self._help(now))
        return compose(*replies)

    def on_answer(self, now: Situation, offered: list[Command], is_yes: bool) -> Reply:
        """The reply to a yes or a no to an offer."""
        if not is_yes:
            return "All right."
        return self._run_or_ask(now, self._tools(now), offered)

    def commands_in(self, now: Situation) -> list[Command]:
        """The commands that the new message gives, or says yes or no to. Otherwise none."""
        tools = self._tools(now)
        question = OFFER.fullmatch(last_question(now.asked))
        try:
            if question and yes_or_no(now.said) is not None:
                return _kept(now, tools, question)
            return self._read(now, tools) or []
        except (Mistake, WrongValue, JobError):
            return []

    def check(self, now: Situation, job_id: str) -> types.Part | None:
        """The call that looks at a job."""
        return call("check_job", job_id=job_id) if "check_job" in now.tools else None

    # Reading a message

    def _tools(self, now: Situation) -> Tools:
        examples = {"timezone": "Europe/Berlin"}
        for phrase in reversed(self._phrases):
            examples |= phrase.slots
        return Tools(now.tools, self._choices, self._required, examples)

    def _answer(self, now: Situation, tools: Tools) -> Reply | None:
        """None if the message is neither an answer, a command nor a phrase."""
        question = last_question(now.asked)
        offered = OFFER.fullmatch(question)
        wanted = ARGUMENT.fullmatch(question)
        kept = _kept(now, tools, offered or wanted)
        is_yes = yes_or_no(now.said)
        if kept and offered and is_yes is not None:
            return self.on_answer(now, kept, is_yes)
        if kept and wanted:
            filled = self._with_answer(now, tools, kept, wanted["argument"])
            if filled:
                return filled
            if is_yes is False or plain(now.said).lower() == "cancel":
                return "All right."
        passed_on = self._pass_on(now, now.said, only_a_choice=True)
        if passed_on:
            return passed_on

        try:
            commands = self._read(now, tools)
        except WrongValue as wrong:
            if all(each.name in tools for each in wrong.commands):
                return [str(wrong), _ask_for(tools, wrong.commands, wrong.argument)]
            return str(wrong)
        if commands:
            return self._run_or_ask(now, tools, commands)
        if kept and wanted:
            return self._other_answer(now, tools, kept, wanted["argument"])
        passed_on = self._pass_on(now, now.said)
        if passed_on:
            return passed_on
        if is_yes is not None and not self._asking(now):
            return "No question is open, so I have done nothing."
        if re.fullmatch(r"(?i)(ok\W+)?thank(s| you)", plain(now.said)):
            return "You are welcome."
        return None

    def _read(self, now: Situation, tools: Tools) -> list[Command] | None:
        names = _names(now)
        text = now.said.strip() if "=" in now.said else plain(now.said)
        named = _NAMED_JOB.fullmatch(text)
        if named and named[1].lower() not in tools:
            return [Command(named[1].lower(), {"job_id": named[2]})]
        typed = parse(text, [name for name in names if name != "answer" or name in tools])
        if typed and "=" in text:
            return [tools.typed(each) for each in typed]
        first_wrong = None
        built_in = [each for each in _BUILT_IN_PHRASES if str(each.meaning).split()[0] not in tools]
        for phrase in [*self._phrases, *built_in]:
            try:
                commands = phrase.read(now.said, tools, names)
                if commands:
                    return commands
            except WrongValue as wrong:
                first_wrong = first_wrong or wrong
        if first_wrong and not typed:
            raise first_wrong
        return typed

    def _run_or_ask(self, now: Situation, tools: Tools, commands: list[Command]) -> Reply:
        for command in commands:
            for argument in tools.missing(command):
                return _ask_for(tools, commands, argument)
        return self.run(now, commands)

    def _with_answer(
        self, now: Situation, tools: Tools, commands: list[Command], argument: str
    ) -> Reply | None:
        """Go on with the commands, if the message can only be the missing argument's value."""
        tool = _lacking(tools, commands, argument)
        is_free = tools.is_free(tool, argument)
        if is_free and not is_quoted(now.said.strip()):
            return None
        try:
            typed = now.said.strip() if tools.choices(tool, argument) else plain(now.said)
            value = tools.strict_value(tool, argument, typed)
        except Mistake:
            return None
        return self._run_or_ask(now, tools, _given(tools, commands, argument, value))

    def _other_answer(
        self, now: Situation, tools: Tools, commands: list[Command], argument: str
    ) -> Reply:
        """Free text may be the value or a change of mind, so the user is asked to confirm it."""
        tool = _lacking(tools, commands, argument)
        if not tools.is_free(tool, argument):
            return [f"That is not a valid {argument}.", _ask_for(tools, commands, argument)]
        text = " ".join(now.said.split())
        typed = text if "array" in tools.kinds(tool, argument) else quote(text)
        filled = _given(tools, commands, argument, tools.value(tool, argument, typed))
        return offer("Is this right?", *_printable(filled))

    def _guess(self, now: Situation, tools: Tools) -> Reply | None:
        question = last_question(now.asked)
        going = now.open_jobs()
        named = [job for job in going if _is_mentioned(job, going, now.said)]
        if question == _WHICH_TO_CANCEL and named:
            commands = [Command("cancel", {})]
        else:
            commands = _guess.nearest(now, tools, _listed_tools(now), self._phrases, _names(now))
        if commands == [Command("cancel", {})] and "cancel" not in tools:
            if not going:
                return "Nothing is running, and I have started nothing."
            if len(named) == 1:
                commands = [_cancel_of(named[0], going)]
        if not commands and (offered := _kept(now, tools, OFFER.fullmatch(question))):
            return offer("I need a plain yes or no.", *offered)
        if commands and write(commands).isprintable() and commands[0].name != "help":
            return offer('Did you mean this? If not, "help" lists what you can type.', *commands)
        return self._help(now)

    def _or_the_error(self, tools: Tools, make: Callable[[], Reply | None]) -> Reply | None:
        try:
            return make()
        except Mistake as mistake:
            said = after("Nothing has started.", str(mistake))
            if mistake.command and mistake.command in tools:
                said.append(markdown(f"Usage: {code(tools.usage(mistake.command))}"))
            return said
        except JobError as error:  # From a function that gives choices.
            return after("That did not work.", str(error))

    # The commands that every agent has

    def _help(self, now: Situation) -> Reply:
        tools = self._tools(now)
        lines = []
        if self._phrases:
            lines += ["You can type one of these phrases, or one with other values:", ""]
            lines += [f"- {literal(each.example)}" for each in self._phrases]
            lines.append("")
        lines += ['The commands, of which several are joined by ";":', ""]
        for name in _listed_tools(now):
            summary = " ".join(tools.descriptions[name].split("\n\n")[0].split()).split(". ")[0]
            lines.append(f"- {code(tools.usage(name))} {literal(summary)}".rstrip(". ") + ".")
        lines.append(
            "- `status` tells of all the jobs, and `cancel` stops one. `help` is this list."
        )
        return with_buttons(markdown("\n".join(lines)), self.examples)

    def _status(self, now: Situation, wanted: dict[str, Any]) -> Reply:
        jobs = [job for job in job_starts(now.calls).values() if _fits(job, wanted)]
        if not jobs:
            if "list_jobs" in now.tools and not wanted:  # A summary may have replaced their calls.
                return call("list_jobs")
            return "There is no such job in this conversation." if wanted else "There are no jobs."
        told = [_id(each) for each in now.news if each.response.get("status") in FINAL]
        shown = [job for job in jobs if job in jobs[-_MOST_JOBS:] or job in now.open_jobs()]
        return compose(
            *(
                self.check(now, _id(job)) or self._state(job, now.facts(job))
                for job in shown
                if _id(job) not in told
            )
        )

    def _cancel(self, now: Situation, wanted: dict[str, Any]) -> Reply:
        is_all = str(wanted.get("all")).lower() in ("true", "yes")
        filters = {key: value for key, value in wanted.items() if key != "all"}
        jobs = [job for job in now.open_jobs() if _fits(job, filters)]
        if "cancel_job" not in now.tools:
            return "I cannot cancel a job, since this agent has no JobTools."
        if list(filters) == ["job_id"]:
            return call("cancel_job", **filters)
        if not jobs:
            nothing = "No such job" if filters else "Nothing"
            return f"{nothing} is running, so I cancelled nothing."
        if len(jobs) == 1 or is_all:
            return [call("cancel_job", job_id=_id(job)) for job in jobs]
        ways = [write([_cancel_of(job, now.open_jobs())]) for job in jobs]
        lines = [
            f"- {code(way)} for {literal(self._subject(job))}"
            for way, job in zip(ways, jobs, strict=True)
        ]
        every = write([Command("cancel", {"all": True, **filters})]) if filters else "cancel all"
        listed = markdown("\n".join([*lines, f"- {code(every)} for all of these"]))
        return question_of(["Which job shall I cancel?", listed, _WHICH_TO_CANCEL], [*ways, every])

    # Jobs' news and questions

    def _tell_of_job(self, now: Situation, news: Exchange) -> Reply:
        job = job_starts(now.calls).get(str(_id(news)), news)
        every = [each for each in now.news if _id(each) == _id(news)]
        facts = {key: value for each in every for key, value in each.response.items()}
        facts |= now.facts(job)
        status = facts.get("status")
        title = self._title(job)
        is_checked = any(each.name == "check_job" for each in every)
        # A check shows findings too, which would then be told twice.
        emitted = [x for e in every if e.name == job.name for x in e.response.get("emitted", ())]
        said = _news.findings(job, self._subject(job), emitted)

        restarts = facts.get("restarts", 0)
        times = f" {restarts} times" if restarts > 1 else ""
        restart = f"{title} was resumed, because its process had stopped{times}."
        if restarts and not _has_said(now, job, restart):
            said.insert(0, restart)
        elif now.said and status in ("done", "failed") and job.name != "set_timer":
            said.insert(0, f"{title} went on while you were away.")

        answers = [each.args["answer"] for each in every if each.name == "answer_job"]
        for answer in answers:
            said += after(f"I gave {self._subject(job)} your answer:", str(answer))
        is_fresh = status == "in-progress" and facts.get("progress", "0%") == "0%"
        is_first = every == [job] and not _has_said(now, job, title) and "check_in" not in facts
        if is_fresh and is_first and not (emitted or restarts or "next_firing" in facts):
            said.append(f"{title} has started.")
        elif (
            (status in FINAL and not (emitted and status == "done" and job.name == "set_timer"))
            or is_checked
            or not (now.said or emitted or answers or _news.is_for_user(facts))
        ):
            said += self._state(job, facts)

        said += _news.files(facts)
        wants_log = is_checked and re.search(r"(?i)\blog\b", now.last_said)
        if facts.get("log") and (wants_log or status in ("failed", "cancelled")):
            said += ["Its log ends:", fenced(str(facts["log"]))]
        return said

    def _state(self, job: Exchange, facts: dict[str, Any]) -> _news.Pieces:
        outcome: Reply = f"{self._title(job)} is done."
        if facts.get("status") == "done" and "result" in facts:
            words = self.outcome(job, facts["result"])
            lead = "is done:" if words.startswith("is done:") else ""
            outcome = after(
                f"{self._title(job)} {lead}", words.removeprefix(lead).removeprefix(" ")
            )
        return _news.state(self._title(job), facts, outcome)

    def _listed(self, jobs: list[dict[str, Any]]) -> Reply:
        lines = []
        for job in jobs:
            args = job["args"] if isinstance(job.get("args"), dict) else {}
            subject = self._subject(Exchange(job["name"], args, job))
            firing = f", next at {job['next_firing']}" if "next_firing" in job else ""
            lines.append(f"- {job['job_id']}: {subject}, {job['status']}{firing}")
        return "\n".join(lines) or "There are no jobs."

    def _subject(self, job: Exchange) -> str:
        return " ".join(self.subject(job).split())

    def _title(self, job: Exchange) -> str:
        subject = self._subject(job)
        return subject[:1].upper() + subject[1:]

    def _asking(self, now: Situation) -> Exchange | None:
        """Questions are put one at a time, so that a yes has one meaning."""
        answers = [each for each in now.calls if each.name == "answer_job"]
        # An answer that has just been refused counts too: somebody else has given one.
        answers = [each for each in answers if _id(each) or each in now.replied]
        answered = [(each.args.get("job_id"), each.args.get("question_id")) for each in answers]
        asking = []
        for job in now.open_jobs() if "answer_job" in now.tools else ():
            facts = now.facts(job)
            if _news.is_for_user(facts) and (_id(job), facts["question_id"]) not in answered:
                asking.append(job)
        # The user may be typing an answer to the one that was put last, so no other overtakes it.
        said = "\n".join(each for each in now.history if isinstance(each, str))
        return max(
            asking, key=lambda job: said.rfind(words_of(self._wording(now, job))), default=None
        )

    def _wording(self, now: Situation, job: Exchange) -> types.Part:
        facts = now.facts(job)
        choices = [str(each) for each in facts.get("choices", ())]
        how = " ".join(f"Say {' or '.join(choices) or 'your answer'}.".split())
        # It needs no buttons, since the job's card has them.
        return question_of([*after(f"{self._title(job)} asks:", facts["message"]), how], ())

    def _job_question(self, now: Situation) -> types.Part | None:
        job = self._asking(now)
        if not job:
            return None
        question = self._wording(now, job)
        replied = "\n".join(each for each in now.replied if isinstance(each, str))
        stands = _was_put_last(question, replied) and not _has_new_question(now, job)
        return None if stands else question

    def _pass_on(
        self, now: Situation, message: str, *, only_a_choice: bool = False
    ) -> types.Part | None:
        """A message can answer only the question that was put last."""
        job = self._asking(now)
        if not job or not _was_put_last(self._wording(now, job), now.asked):
            return None
        if _has_new_question(now, job):
            return None
        facts = now.facts(job)
        choices = [str(each) for each in facts.get("choices", ())]
        answer = None if only_a_choice else message.strip()
        if choices:
            word = {True: "yes", False: "no", None: message}[yes_or_no(message)]
            answer = choice_in(message, choices) or choice_in(word, choices)
        if not answer:
            return None
        return call("answer_job", job_id=_id(job), question_id=facts["question_id"], answer=answer)

    def _deliverable(self, now: Situation, reply: list[types.Part]) -> Reply:
        """The reply to send: never empty, and with `ask_user` only while a job holds the turn."""
        if not (now.open_jobs() and "ask_user" in now.tools):
            reply = compose(
                *(
                    with_buttons(markdown(words_of(part)), buttons_of([part]))
                    if is_question(part)
                    else part
                    for part in reply
                )
            )
        if reply:
            return reply
        can_wait = now.open_jobs() and "keep_waiting" in now.tools
        has_tried = any("error" in each.response for each in now.news)
        return call("keep_waiting") if can_wait and not has_tried else "Nothing new."


def _kept(now: Situation, tools: Tools, question: re.Match[str] | None) -> list[Command]:
    """The commands that are written out in a question."""
    commands = parse(question["commands"], _names(now)) if question else None
    return [tools.typed(each) for each in commands or ()]


def _names(now: Situation) -> list[str]:
    return [*(name for name in now.tools if name not in _INTERNAL), *_BUILT_IN]


def _listed_tools(now: Situation) -> list[str]:
    return [name for name in now.tools if name not in (*_INTERNAL, *_UNLISTED)]


def _ends_turn(part: types.Part) -> bool:
    return bool(part.function_call and part.function_call.name in ("ask_user", "keep_waiting"))


def _id(exchange: Exchange) -> Any:
    return exchange.response.get("job_id")


def _lacks_a_timezone(news: Exchange) -> bool:
    """The timer's own error tells a model to ask the user for one."""
    if news.name != "set_timer" or "timezone" in news.args:
        return False
    return "needs a timezone" in str(news.response.get("error"))


def _one_for_each_job(news: list[Exchange]) -> list[Exchange]:
    firsts: dict[Any, Exchange] = {}
    for each in news:
        firsts.setdefault(_id(each) or each, each)
    return list(firsts.values())


def _fits(job: Exchange, wanted: dict[str, Any]) -> bool:
    own = {"tool": job.name, **job.args, "job_id": _id(job)}
    return all(
        key in own and str(own[key]).casefold() == str(value).casefold()
        for key, value in wanted.items()
    )


def _cancel_of(job: Exchange, going: list[Exchange]) -> Command:
    """The command that cancels this job and no other, by an argument if one tells it apart."""
    for key, value in sorted(job.args.items(), key=lambda each: not str(each[1])[:1].isalpha()):
        command = Command("cancel", {key: value})
        is_short = isinstance(value, str) and len(value) < 40 and value.isprintable()
        if is_short and key != "all" and [j for j in going if _fits(j, command.args)] == [job]:
            return command
    return Command("cancel", {"job_id": _id(job)})


def _is_mentioned(job: Exchange, going: list[Exchange], message: str) -> bool:
    [value] = _cancel_of(job, going).args.values()
    return bool(re.search(rf"(?i)(?<!\w){re.escape(value)}(?!\w)", message))


def _lacking(tools: Tools, commands: list[Command], argument: str) -> str:
    lacking = (
        c for c in commands if argument in tools.arguments(c.name) and argument not in c.args
    )
    return next(lacking, commands[0]).name


def _given(tools: Tools, commands: list[Command], argument: str, value: Any) -> list[Command]:
    """One answer serves each call of the tool that lacks the argument."""
    tool = _lacking(tools, commands, argument)
    return [
        Command(name, {**args, argument: args.get(argument, value)} if name == tool else args)
        for name, args in commands
    ]


def _printable(commands: list[Command]) -> list[Command]:
    if not write(commands).isprintable():
        raise Mistake(
            "A value has a line break or a control character, so type the whole command at once.",
            commands[0].name,
        )
    return commands


def _ask_for(tools: Tools, commands: list[Command], argument: str) -> types.Part:
    tool = _lacking(tools, commands, argument)
    choices = tools.choices(tool, argument)
    shown = choices[:_MOST_CHOICES]
    words = f"Which {argument.replace('_', ' ')}?"
    if choices:
        more = f" and {len(choices) - len(shown):,} more" if shown != choices else ""
        words += f" The choices are: {', '.join(shown)}{more}."
    elif argument in tools.examples:
        shown = [tools.examples[argument]]
        words += f" One example is {shown[0]}."
    elif not tools.pattern(argument):
        words += f" It is {tools.in_words(tool, argument)}."
    line = f"Say the `{argument}` for {code(write(_printable(commands)))}, or no."
    return question_of([" ".join(words.split()), markdown(line)], shown)


def _was_put_last(question: types.Part, said: str) -> bool:
    words = words_of(question)
    _, found, since = said.rpartition(words)
    return bool(found) and not last_question(since)


def _has_new_question(now: Situation, job: Exchange) -> bool:
    updates = (each for each in now.news if each.name == job.name and _id(each) == _id(job))
    return any("check_in" not in each.response for each in updates)


def _has_said(now: Situation, job: Exchange, words: str) -> bool:
    """Whether the model has said this since it started the job."""
    since = now.history[now.history.index(job) :] if job in now.history else now.history
    return any(literal(words) in each for each in since if isinstance(each, str))
